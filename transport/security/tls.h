// Reads and checks certificates, since gRPC would only say that some handshake failed.
#pragma once

#include <ctime>
#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace paramd::transport {

struct TlsFiles {
  std::filesystem::path ca;  // The authorities that are trusted. Empty means no TLS.
  // This process's certificate, followed by any intermediates. A client may have none.
  std::filesystem::path certificate;
  std::filesystem::path key;
};

// What the files hold, in PEM.
struct Tls {
  std::string ca;
  std::string certificate;
  std::string key;
  std::time_t expiry = 0;  // When the certificate expires.

  bool operator==(const Tls&) const = default;
};

// Fails unless each file is what it should be, and the key is the certificate's.
absl::StatusOr<Tls> ReadTls(const TlsFiles& files);

// Fails unless a peer with the same authorities would accept the certificate today. An IPv6 address
// in `host` has no brackets.
absl::Status CheckValidForServer(const Tls& tls, const std::string& host);
absl::Status CheckValidForClient(const Tls& tls);

}  // namespace paramd::transport
