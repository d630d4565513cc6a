// A job's model buffers and trainer states, which the coordinator keeps. A changed buffer replaces
// the one of the same name, or is added if there is none.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "core/spec.h"

namespace paramd::server {

// The bytes of data in each buffer, by name.
using BufferSizes = google::protobuf::Map<std::string, std::uint64_t>;

BufferSizes SizesOf(const ModelBuffers& buffers);

// The memory that the buffers take, or would take after a change.
std::uint64_t BytesOf(const ModelBuffers& present, const BufferSizes& changed = {});
std::uint64_t TrainerStateBytes(const v1::JobState& state);

// Like BytesOf, but fails if the result exceeds kMaxBufferBytes.
absl::StatusOr<std::uint64_t> CheckedBytesOf(const ModelBuffers& present,
                                             const BufferSizes& changed);

void ApplyBufferChanges(ModelBuffers& present, const ModelBuffers& changed);

}  // namespace paramd::server
