// The socket addresses that a HOST:PORT stands for.
#pragma once

#include <sys/socket.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace paramd::transport {

// An IPv4 or IPv6 address, with a port.
class Endpoint {
 public:
  // An IPv4 address that is mapped into IPv6 becomes plain IPv4.
  explicit Endpoint(const sockaddr* address);

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  socklen_t length() const;
  int family() const { return storage_.ss_family; }

  std::string host_bytes() const;  // 4 or 16 bytes, in network order.
  int port() const;
  Endpoint WithPort(int port) const;

  bool is_loopback() const;
  bool is_wildcard() const;
  std::string ToString() const;  // HOST:PORT

  bool operator==(const Endpoint& other) const {
    return host_bytes() == other.host_bytes() && port() == other.port();
  }

 private:
  sockaddr_storage storage_{};
};

// Returns at least one endpoint, without repeats and with IPv4 first. Fails with UNAVAILABLE if the
// name does not resolve.
absl::StatusOr<std::vector<Endpoint>> Resolve(const std::string& address);

// The two ends of a socket.
absl::StatusOr<Endpoint> LocalEnd(int socket);
absl::StatusOr<Endpoint> RemoteEnd(int socket);

}  // namespace paramd::transport
