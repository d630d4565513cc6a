#include "server/coordinator/buffers.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "core/limits.h"
#include "core/spec.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::server {

BufferSizes SizesOf(const ModelBuffers& buffers) {
  BufferSizes sizes;
  for (const v1::ModelBuffer& buffer : buffers) sizes[buffer.name()] = buffer.data().size();
  return sizes;
}

std::uint64_t BytesOf(const ModelBuffers& present, const BufferSizes& changed) {
  std::uint64_t total = 0;
  for (const v1::ModelBuffer& buffer : present) {
    if (!changed.contains(buffer.name())) total += buffer.name().size() + buffer.data().size();
  }
  for (const auto& [name, size] : changed) {
    // The size is capped so that the sum cannot overflow.
    total += name.size() + std::min<std::uint64_t>(size, kMaxBufferBytes + 1);
  }
  return total;
}

std::uint64_t TrainerStateBytes(const v1::JobState& state) {
  std::uint64_t total = state.after_step().size();
  for (const std::string& each : state.trainer_states()) total += each.size();
  return total;
}

absl::StatusOr<std::uint64_t> CheckedBytesOf(const ModelBuffers& present,
                                             const BufferSizes& changed) {
  const std::uint64_t total = BytesOf(present, changed);
  if (changed.empty() || total <= kMaxBufferBytes) return total;
  return InvalidArgument("the persistent buffers would exceed ", FormatBytes(kMaxBufferBytes));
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
