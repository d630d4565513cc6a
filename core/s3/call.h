// One call of S3's API: signed, retried, and with S3's errors as statuses.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/s3/address.h"
#include "core/s3/http.h"

namespace paramd::s3 {

// With kYes, faults that may pass are retried for 30 seconds. The error is then one that IsOutage.
enum class Retry : std::uint8_t { kNo, kYes };

// It must be safe to repeat.
struct Call {
  const char* verb;  // For errors, which read "cannot <verb> <path>: ...".
  std::string method;
  std::filesystem::path path;
  bool is_on_bucket = false;  // The path is then only for errors and for its bucket.
  Query query;
  std::vector<std::string> headers;
  std::string_view body;
  std::size_t max_reply_bytes = 16 * kMiB;
  Retry retry = Retry::kYes;
};

// NOT_FOUND means that the object or the upload is missing. The result is never UNAVAILABLE or
// ABORTED, which mean something else to paramd.
absl::StatusOr<HttpReply> Perform(const Call& call);

// Whether a call was refused for its If-Match or If-None-Match.
inline bool HasChanged(const absl::Status& status) { return absl::IsAlreadyExists(status); }

}  // namespace paramd::s3
