#pragma once

#include <functional>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "transport/security/tls.h"

namespace paramd::transport {

// What a caller trusts and presents. Either source may be absent. They are asked again and again,
// from any thread, so that what they give may be rotated.
struct Credentials {
  std::function<absl::StatusOr<Tls>()> tls;            // For each channel.
  std::function<absl::StatusOr<std::string>()> token;  // For each call.
  std::string server_name;  // What the peer's certificate names, if not the dialled host.
};

// Those of a directory laid out like a Kubernetes Secret: any of ca.crt, tls.crt with tls.key, and
// token. The default is $PARAMD_CREDENTIALS, and an empty name means none.
absl::StatusOr<Credentials> FindCredentials(const std::optional<std::string>& directory);

}  // namespace paramd::transport
