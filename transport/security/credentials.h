#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "transport/security/tls.h"

namespace paramd::transport {

// What a caller trusts and presents. The certificates are read for each channel, and the token for
// each call, so all may be rotated.
struct Credentials {
  TlsFiles tls;
  std::filesystem::path token_file;  // Its first is presented. Empty means none.
  std::string server_name;           // What the peer's certificate names, if not the dialled host.
};

// Those of a directory laid out like a Kubernetes Secret: any of ca.crt, tls.crt with tls.key, and
// token. The default is $PARAMD_CREDENTIALS, and an empty name means none.
absl::StatusOr<Credentials> FindCredentials(const std::optional<std::string>& directory);

}  // namespace paramd::transport
