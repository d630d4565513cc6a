// One HTTP exchange, through libcurl. Connections are kept for the next.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/limits.h"

namespace paramd::s3 {

struct HttpRequest {
  // Signature Version 4, for S3.
  struct Signer {
    std::string region;
    std::string key_id;
    std::string secret;
  };

  std::string method = "GET";
  std::string url;
  std::vector<std::string> headers;  // Each is "name: value".
  std::string_view body;
  std::size_t max_reply_bytes = 16 * kMiB;
  std::optional<Signer> signer;
  bool is_to_this_host = false;  // It then takes no proxy, and must answer within seconds.
};

struct HttpReply {
  // Returns an empty string if there is none. `name` is in lower case.
  std::string header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
  }

  int status = 0;
  std::map<std::string, std::string> headers;
  std::string body;
};

// Any status of HTTP is a reply. Fails with UNAVAILABLE if another try may succeed, and with
// OUT_OF_RANGE if the reply is too large. Thread-safe.
absl::StatusOr<HttpReply> Send(const HttpRequest& request);

}  // namespace paramd::s3
