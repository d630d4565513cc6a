#include "transport/security/cleartext.h"

#include <unistd.h>

#include <algorithm>

#include "core/status.h"
#include "transport/security/socket_owner.h"

namespace paramd::transport {

absl::StatusOr<std::string> CleartextTarget(const std::string& address, bool has_token) {
  ASSIGN_OR_RETURN(const std::vector<Endpoint> endpoints, Resolve(address));
  if (std::ranges::none_of(endpoints, &Endpoint::is_loopback)) {
    if (!has_token) return address;
    return PermissionDenied(address, " is beyond loopback, where a token needs TLS; ",
                            "the credentials have no ca.crt");
  }
  absl::Status problem;
  for (const Endpoint& endpoint : endpoints) {
    if (!endpoint.is_loopback()) continue;
    absl::StatusOr<uid_t> owner = SocketOwner(endpoint, std::nullopt);
    if (owner.ok() && *owner != geteuid() && *owner != 0) {
      owner = PermissionDenied("it belongs to user ", *owner);
    }
    const bool is_foreign = absl::IsPermissionDenied(owner.status());
    if (owner.ok() || (is_foreign && has_token)) return endpoint.ToString();
    if (is_foreign) {
      problem = PermissionDenied("will not connect to ", address, ": ", owner.status().message(),
                                 "; another user's daemon needs credentials");
    } else if (!absl::IsNotFound(owner.status())) {
      problem.Update(Annotate(owner.status(), "cannot tell who listens there"));
    }
  }
  return problem.ok() ? Unavailable("nothing listens there") : problem;
}

}  // namespace paramd::transport
