// Asks the kernel which user is at the other end of a connection on loopback.
#pragma once

#include <sys/types.h>

#include <optional>

#include "absl/status/statusor.h"
#include "transport/addresses.h"

namespace paramd::transport {

// Returns the user whose TCP socket, in this network namespace, is at `local` and connected to
// `remote`. Without `remote`, it looks for a socket that listens at `local`. Fails with NOT_FOUND
// if there is no such socket, or it has been closed.
absl::StatusOr<uid_t> SocketOwner(const Endpoint& local, const std::optional<Endpoint>& remote);

// Like SocketOwner, but scans all sockets in /proc/net. SocketOwner falls back on it where the
// kernel has no socket diagnostics, as under gVisor.
absl::StatusOr<uid_t> ListedSocketOwner(const Endpoint& local,
                                        const std::optional<Endpoint>& remote);

}  // namespace paramd::transport
