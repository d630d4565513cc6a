// Writes a large object, several parts at a time.
//
// It sends 8 parts of 8 MiB at a time, from 72 MiB of buffers. Parts grow for an object above 78
// GiB, and one above 5 TiB is refused.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "core/storage.h"

namespace paramd::s3 {

// Returns a part size with which an object of that size keeps to S3's limits, if there is one.
absl::StatusOr<std::uint64_t> PartBytesFor(std::uint64_t object_bytes);

absl::StatusOr<std::unique_ptr<Sink>> StartUpload(const std::filesystem::path& path,
                                                  std::uint64_t bytes);

}  // namespace paramd::s3
