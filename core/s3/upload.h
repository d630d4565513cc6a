// Writes a large object, several parts at a time.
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
