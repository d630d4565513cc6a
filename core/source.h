#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>

#include "absl/status/statusor.h"

namespace paramd {

// A file that is open for reading, wherever it is stored. Errors name it. Not thread-safe.
class Source {
 public:
  virtual ~Source() = default;

  virtual const std::filesystem::path& path() const = 0;
  virtual absl::StatusOr<std::uint64_t> Size() const = 0;
  virtual absl::StatusOr<std::int64_t> ModifiedUnixNs() const = 0;

  // Drops any cached copy, so that a scan reads what is really stored.
  virtual void ExpectFreshScan() = 0;

  // Reads all the bytes, or fails. Reading past the end fails with DATA_LOSS.
  virtual absl::Status ReadAt(std::uint64_t offset, std::span<std::byte> into) = 0;
};

}  // namespace paramd
