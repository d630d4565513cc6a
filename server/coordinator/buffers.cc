#include "server/coordinator/buffers.h"

#include "absl/container/flat_hash_map.h"
#include "core/limits.h"
#include "core/spec.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::server {

absl::Status ValidateBufferChanges(const ModelBuffers& present, const ModelBuffers& changed) {
  if (changed.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(ValidateBuffers(changed));
  absl::flat_hash_map<absl::string_view, std::size_t> sizes;
  for (const ModelBuffers* buffers : {&present, &changed}) {
    for (const v1::ModelBuffer& buffer : *buffers) sizes[buffer.name()] = buffer.ByteSizeLong();
  }
  std::size_t total = 0;
  for (const auto& [name, size] : sizes) total += size;
  if (total > kMaxBufferBytes) {
    return InvalidArgument("the persistent buffers would exceed ", FormatBytes(kMaxBufferBytes));
  }
  return absl::OkStatus();
}

void ApplyBufferChanges(ModelBuffers& present, const ModelBuffers& changed) {
  if (changed.empty()) return;
  absl::flat_hash_map<std::string, v1::ModelBuffer*> by_name;
  for (v1::ModelBuffer& buffer : present) by_name[buffer.name()] = &buffer;
  for (const v1::ModelBuffer& buffer : changed) {
    const auto found = by_name.find(buffer.name());
    *(found == by_name.end() ? present.Add() : found->second) = buffer;
  }
}

}  // namespace paramd::server
