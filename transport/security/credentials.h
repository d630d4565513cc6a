#pragma once

#include <functional>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "transport/security/tls.h"

namespace paramd::transport {

// What a caller trusts and presents. Either function may be empty. They are called repeatedly, from
// any thread, so that their results can be rotated.
struct Credentials {
  std::function<absl::StatusOr<Tls>()> tls;            // Called for each channel.
  std::function<absl::StatusOr<std::string>()> token;  // Called for each call.
  std::string server_name;  // The name in the peer's certificate, if it is not the dialled host.
};

// Returns the credentials in a directory laid out like a Kubernetes Secret, with any of ca.crt,
// tls.crt with tls.key, and token. The default is $PARAMD_CREDENTIALS, and an empty name means
// none.
absl::StatusOr<Credentials> FindCredentials(const std::optional<std::string>& directory);

}  // namespace paramd::transport
