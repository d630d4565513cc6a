#include "transport/addresses.h"

#include <arpa/inet.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "core/status.h"
#include "transport/grpc/channel.h"

namespace paramd::transport {
namespace {

template <typename Address>
Address CopyAs(const sockaddr_storage& storage) {
  Address address{};
  std::memcpy(&address, &storage, sizeof(address));
  return address;
}

absl::StatusOr<Endpoint> EndOf(int socket, int (*ask)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = sizeof(storage);
  if (ask(socket, address, &length) != 0) return ErrnoError("cannot read a socket's address");
  return Endpoint(address);
}

}  // namespace

Endpoint::Endpoint(const sockaddr* address) {
  storage_.ss_family = address->sa_family;
  std::memcpy(&storage_, address, length());
  const auto given = CopyAs<sockaddr_in6>(storage_);
  if (family() != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&given.sin6_addr)) return;
  const sockaddr_in plain = {AF_INET, given.sin6_port, {given.sin6_addr.s6_addr32[3]}};
  std::memcpy(&storage_, &plain, sizeof(plain));
}

socklen_t Endpoint::length() const {
  return family() == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
}

std::string Endpoint::host_bytes() const {
  const auto bytes = [](const auto& host) {
    return std::string(reinterpret_cast<const char*>(&host), sizeof(host));
  };
  return family() == AF_INET6 ? bytes(CopyAs<sockaddr_in6>(storage_).sin6_addr)
                              : bytes(CopyAs<sockaddr_in>(storage_).sin_addr);
}

// Both families keep the port in the same place.
int Endpoint::port() const { return ntohs(CopyAs<sockaddr_in>(storage_).sin_port); }

Endpoint Endpoint::WithPort(int port) const {
  Endpoint moved = *this;
  const std::uint16_t number = htons(static_cast<std::uint16_t>(port));
  std::memcpy(reinterpret_cast<char*>(&moved.storage_) + offsetof(sockaddr_in, sin_port), &number,
              sizeof(number));
  return moved;
}

bool Endpoint::is_loopback() const {
  if (family() == AF_INET) return host_bytes().front() == IN_LOOPBACKNET;
  const in6_addr host = CopyAs<sockaddr_in6>(storage_).sin6_addr;
  return IN6_IS_ADDR_LOOPBACK(&host);
}

bool Endpoint::is_wildcard() const {
  return host_bytes().find_first_not_of('\0') == std::string::npos;
}

std::string Endpoint::ToString() const {
  std::array<char, INET6_ADDRSTRLEN> host{};
  inet_ntop(family(), host_bytes().data(), host.data(), host.size());
  return family() == AF_INET6 ? absl::StrCat("[", host.data(), "]:", port())
                              : absl::StrCat(host.data(), ":", port());
}

absl::StatusOr<std::vector<Endpoint>> Resolve(const std::string& address) {
  ASSIGN_OR_RETURN(const HostPort parsed, ParseAddress(address));
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(WithoutBrackets(parsed.host).c_str(), std::to_string(parsed.port).c_str(), &hints,
                  &found) != 0) {
    return Unavailable("the name does not resolve");
  }
  std::vector<Endpoint> endpoints;
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    const Endpoint endpoint(each->ai_addr);
    if (std::ranges::count(endpoints, endpoint) == 0) endpoints.push_back(endpoint);
  }
  freeaddrinfo(found);
  std::ranges::stable_sort(endpoints, {}, &Endpoint::family);
  return endpoints;
}

absl::StatusOr<Endpoint> LocalEnd(int socket) { return EndOf(socket, getsockname); }
absl::StatusOr<Endpoint> RemoteEnd(int socket) { return EndOf(socket, getpeername); }

}  // namespace paramd::transport
