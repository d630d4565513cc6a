// Asks the kernel which user is at the other end of a connection on loopback.
#pragma once

#include <sys/types.h>

#include <optional>

#include "absl/status/statusor.h"
#include "transport/addresses.h"

namespace paramd::transport {

// The user whose TCP socket, in this network namespace, is at `local` and connected to `remote`.
// Without `remote`, the one whose socket listens for connections to `local`. NOT_FOUND if there is
// no such socket, or it has been closed.
absl::StatusOr<uid_t> SocketOwner(const Endpoint& local, const std::optional<Endpoint>& remote);

// The same from /proc/net, which takes a pass over all sockets. SocketOwner uses it where the
// kernel has no socket diagnostics, as under gVisor.
absl::StatusOr<uid_t> ListedSocketOwner(const Endpoint& local,
                                        const std::optional<Endpoint>& remote);

}  // namespace paramd::transport
