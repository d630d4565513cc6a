// Small objects, and listings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/s3/call.h"

namespace paramd::s3 {

struct Object {
  std::string content;
  std::string etag;
};

absl::StatusOr<Object> Get(const std::filesystem::path& path, std::size_t max_bytes,
                           Retry retry = Retry::kYes);

struct Facts {
  std::uint64_t bytes = 0;
  std::int64_t modified_unix_ns = 0;
  std::string etag;
};

absl::StatusOr<Facts> Examine(const std::filesystem::path& path);

// Writes the object if it still has that ETag, or if there is none and `etag` is empty. Otherwise
// the result is one that HasChanged. So a request that arrives late cannot undo a later one.
absl::Status PutIfUnchanged(const std::filesystem::path& path, const std::string& content,
                            const std::string& etag, Retry retry = Retry::kYes);

enum class Listing : std::uint8_t {
  kEntries,  // The directory's files and directories.
  kTree,     // All files below it.
  kAnyFile,  // One or more of those, if there are any.
};

// The results are relative to `directory`, and sorted.
absl::StatusOr<std::vector<std::string>> List(const std::filesystem::path& directory,
                                              Listing listing);

struct Upload {
  std::filesystem::path path;
  std::string id;
};

// The multipart uploads below `directory` that were neither completed nor aborted.
absl::StatusOr<std::vector<Upload>> ListUploads(const std::filesystem::path& directory);

// These two succeed if it is gone already.
absl::Status Abort(const Upload& upload, Retry retry = Retry::kYes);
absl::Status Delete(const std::filesystem::path& path);

}  // namespace paramd::s3
