#include "server/security/exposure.h"

#include <netdb.h>
#include <netinet/in.h>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/strip.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::server {
namespace {

bool IsLoopback(const addrinfo& found) {
  if (found.ai_family == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6*>(found.ai_addr)->sin6_addr);
  }
  const in_addr_t address = reinterpret_cast<const sockaddr_in*>(found.ai_addr)->sin_addr.s_addr;
  return ntohl(address) >> 24 == IN_LOOPBACKNET;
}

}  // namespace

absl::StatusOr<bool> IsBeyondLoopback(const std::string& host) {
  const std::string name(absl::StripSuffix(absl::StripPrefix(host, "["), "]"));
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(name.c_str(), nullptr, nullptr, &found); error != 0) {
    return InvalidArgument("cannot listen on ", Quoted(host), ": ", gai_strerror(error));
  }
  const absl::Cleanup release = [&] { freeaddrinfo(found); };
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    if (!IsLoopback(*each)) return true;
  }
  return false;
}

}  // namespace paramd::server
