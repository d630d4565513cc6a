#include "core/snapshot/buffers.h"

#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "core/limits.h"
#include "core/snapshot/pool.h"
#include "core/spec.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::snapshot {
namespace {

constexpr const char* kKind = "buffer";

}  // namespace

absl::StatusOr<v1::SnapshotFile> SaveBuffers(const JobPaths& paths, const ModelBuffers& buffers) {
  RETURN_IF_ERROR(ValidateBuffers(buffers));
  std::vector<PoolEntry> entries;
  for (const v1::ModelBuffer& buffer : buffers) {
    const EntryKey key{.kind = kKind, .number = entries.size(), .name = buffer.name()};
    const auto read = [&buffer](std::uint64_t offset, std::span<std::byte> into) {
      std::memcpy(into.data(), &buffer.data()[offset], into.size());
      return absl::OkStatus();
    };
    entries.push_back({.tensor = {.name = key.ToString(),
                                  .dtype = buffer.dtype(),
                                  .shape = {buffer.shape().begin(), buffer.shape().end()}},
                       .bytes = buffer.data().size(),
                       .read = read});
  }
  return WritePoolFile(paths, v1::SnapshotFile::BUFFERS, std::move(entries));
}

absl::StatusOr<ModelBuffers> LoadBuffers(const JobPaths& paths, const v1::SnapshotFile& stored) {
  RETURN_IF_ERROR(VerifyPoolFile(paths, stored));
  ASSIGN_OR_RETURN(const auto file, OpenPoolFile(paths, stored));
  ASSIGN_OR_RETURN(const safetensors::Header header, safetensors::ReadHeader(*file));
  const std::string damaged = Printable(file->path()) + " is damaged: ";

  ModelBuffers buffers;
  for (std::size_t i = 0; i < header.tensors.size(); ++i) buffers.Add();
  std::uint64_t total = 0;
  for (const auto& [tensor, offset, bytes] : header.tensors) {
    const std::optional<EntryKey> key = EntryKey::Parse(tensor.name);
    if (!key || key->kind != kKind || key->number >= header.tensors.size()) {
      return DataLoss(damaged, Quoted(tensor.name), " is not a buffer");
    }
    total += bytes;
    if (total > kMaxBufferBytes) {
      return DataLoss(damaged, "its buffers exceed ", FormatBytes(kMaxBufferBytes));
    }
    v1::ModelBuffer& buffer = buffers[static_cast<int>(key->number)];
    buffer.set_name(key->name);
    buffer.set_dtype(tensor.dtype);
    buffer.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
    buffer.mutable_data()->resize(bytes);
    RETURN_IF_ERROR(
        file->ReadAt(offset, std::as_writable_bytes(std::span(*buffer.mutable_data()))));
  }
  // A repeated number leaves another buffer without a name, which this refuses too.
  if (const absl::Status status = ValidateBuffers(buffers); !status.ok()) {
    return DataLoss(damaged, status.message());
  }
  return buffers;
}

}  // namespace paramd::snapshot
