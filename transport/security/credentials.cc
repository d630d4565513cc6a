#include "transport/security/credentials.h"

#include <dirent.h>

#include <cstdlib>

#include "core/status.h"
#include "core/text.h"
#include "transport/security/tokens.h"

namespace paramd::transport {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<std::string> ReadFirstToken(const fs::path& path) {
  ASSIGN_OR_RETURN(const std::vector<std::string> tokens, ReadSomeTokens(path));
  return tokens.front();
}

}  // namespace

absl::StatusOr<Credentials> FindCredentials(const std::optional<std::string>& directory) {
  const char* const inherited = std::getenv("PARAMD_CREDENTIALS");
  const std::string given = directory.value_or(inherited == nullptr ? "" : inherited);
  if (given.empty()) return Credentials();
  const std::string subject = "the credentials directory " + Quoted(given);
  DIR* const listing = opendir(given.c_str());
  if (listing == nullptr) return InvalidArgument(ErrnoError("cannot open " + subject).message());
  closedir(listing);

  const auto find = [&](const char* name) {
    std::error_code unused;
    const fs::path path = fs::absolute(given, unused) / name;
    // A broken link counts as present, so that reading it fails instead of turning security off.
    return fs::exists(fs::symlink_status(path, unused)) ? path : fs::path();
  };
  const TlsFiles tls{find("ca.crt"), find("tls.crt"), find("tls.key")};
  const fs::path token = find("token");
  if (tls.certificate.empty() != tls.key.empty()) {
    return InvalidArgument(subject, " must have both tls.crt and tls.key, or neither");
  }
  if (tls.ca.empty() && (token.empty() || !tls.key.empty())) {
    return InvalidArgument(subject, " has no ca.crt");
  }
  Credentials found;
  if (!tls.ca.empty()) found.tls = std::bind_front(ReadTls, tls);
  if (!token.empty()) found.token = std::bind_front(ReadFirstToken, token);
  return found;
}

}  // namespace paramd::transport
