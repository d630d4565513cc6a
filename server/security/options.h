// What an operator chooses about access. docs/security.md has the flags.
#pragma once

#include <filesystem>

#include "transport/security/tls.h"

namespace paramd::server {

struct SecurityOptions {
  transport::TlsFiles tls;
  bool mutual_tls = false;
  std::filesystem::path token_file;
  std::filesystem::path read_only_token_file;
  // Unless tokens or certificates are required, admits any user from any machine.
  bool insecure = false;

  // Whether the daemon admits only the user that it runs as.
  bool is_private() const { return token_file.empty() && !mutual_tls && !insecure; }

  // Whether callers are authenticated and their traffic is encrypted.
  bool is_secure() const { return !tls.ca.empty() && (mutual_tls || !token_file.empty()); }
};

}  // namespace paramd::server
