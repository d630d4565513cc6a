#include "server/rpc/addresses.h"

#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <cstring>

#include "core/status.h"
#include "transport/grpc/channel.h"

namespace paramd::server {
namespace {

bool IsLoopback(const sockaddr_storage& address) {
  if (address.ss_family == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6&>(address).sin6_addr);
  }
  return ntohl(reinterpret_cast<const sockaddr_in&>(address).sin_addr.s_addr) >> 24 ==
         IN_LOOPBACKNET;
}

}  // namespace

absl::StatusOr<std::vector<sockaddr_storage>> Resolve(const std::string& address) {
  ASSIGN_OR_RETURN(const transport::HostPort parsed, transport::ParseAddress(address));
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error = getaddrinfo(transport::WithoutBrackets(parsed.host).c_str(),
                                std::to_string(parsed.port).c_str(), &hints, &found);
  if (error != 0) return InvalidArgument("cannot listen on ", address, ": ", gai_strerror(error));
  std::vector<sockaddr_storage> addresses;
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    std::memcpy(&addresses.emplace_back(), each->ai_addr, each->ai_addrlen);
  }
  freeaddrinfo(found);
  return addresses;
}

absl::StatusOr<bool> IsBeyondLoopback(const std::string& address) {
  ASSIGN_OR_RETURN(const std::vector<sockaddr_storage> addresses, Resolve(address));
  return !std::ranges::all_of(addresses, IsLoopback);
}

}  // namespace paramd::server
