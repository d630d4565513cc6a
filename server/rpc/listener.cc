#include "server/rpc/listener.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <chrono>
#include <climits>

#include "core/headroom.h"
#include "core/status.h"
#include "server/log.h"
#include "transport/addresses.h"
#include "transport/grpc/channel.h"

namespace paramd::server {
namespace {

// The kernel holds a connection back until it has sent something, or for this long. So a port
// scan or a burst of idle connections takes no descriptor.
constexpr int kSilenceSeconds = 60;

void SetOption(int socket, int level, int name, int value) {
  setsockopt(socket, level, name, &value, sizeof(value));
}

// Returns NOT_FOUND if this machine lacks the address.
absl::StatusOr<UniqueFd> ListenAt(const transport::Endpoint& endpoint) {
  UniqueFd fd(socket(endpoint.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (fd.valid()) {
    SetOption(fd.get(), SOL_SOCKET, SO_REUSEADDR, 1);
    SetOption(fd.get(), IPPROTO_TCP, TCP_DEFER_ACCEPT, kSilenceSeconds);
    if (endpoint.family() == AF_INET6) SetOption(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (bind(fd.get(), endpoint.get(), endpoint.length()) == 0 && listen(fd.get(), INT_MAX) == 0) {
      return fd;
    }
  }
  if (errno == EAFNOSUPPORT || errno == EADDRNOTAVAIL) return NotFound("no such address");
  return Unavailable("the port is in use or not allowed");
}

// Listens on all IPv6 and IPv4 addresses, or only on IPv4 if the kernel lacks IPv6.
absl::StatusOr<UniqueFd> ListenEverywhere(int port) {
  const sockaddr_in6 v6 = {.sin6_family = AF_INET6};
  const sockaddr_in v4 = {.sin_family = AF_INET};
  const auto listen_at = [port](const void* any) {
    return ListenAt(transport::Endpoint(static_cast<const sockaddr*>(any)).WithPort(port));
  };
  absl::StatusOr<UniqueFd> fd = listen_at(&v6);
  return absl::IsNotFound(fd.status()) ? listen_at(&v4) : std::move(fd);
}

// Also returns OK if no connection was waiting.
absl::Status AcceptOne(int socket, const Listener::Handler& handler) {
  const int connection = accept4(socket, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (connection < 0) {
    if (errno == EAGAIN || errno == ECONNABORTED) return absl::OkStatus();
    absl::Status failure = ErrnoError("cannot accept it");
    // The connection may stay in the queue, so this pause prevents a busy loop.
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    return failure;
  }
  if (absl::Status room = CheckRoomForConnection(connection); !room.ok()) {
    close(connection);
    return room;
  }
  SetOption(connection, IPPROTO_TCP, TCP_NODELAY, 1);
  SetOption(connection, IPPROTO_TCP, TCP_USER_TIMEOUT, transport::kPingTimeoutMs);
  handler(connection);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Open(const std::string& address) {
  const auto endpoints = transport::Resolve(address);
  RETURN_IF_ERROR(Annotate(endpoints.status(), "cannot listen on " + address));
  std::unique_ptr<Listener> listener(new Listener());
  listener->stop_ = UniqueFd(eventfd(0, EFD_CLOEXEC));
  if (!listener->stop_.valid()) return ErrnoError("cannot listen on " + address);
  int& port = listener->port_ = endpoints->front().port();
  for (const transport::Endpoint& endpoint : *endpoints) {
    absl::StatusOr<UniqueFd> fd =
        endpoint.is_wildcard() ? ListenEverywhere(port) : ListenAt(endpoint.WithPort(port));
    if (absl::IsNotFound(fd.status())) continue;
    if (!fd.ok()) return CannotListen(address);
    ASSIGN_OR_RETURN(const transport::Endpoint bound, transport::LocalEnd(fd->get()));
    port = bound.port();
    listener->sockets_.push_back(*std::move(fd));
  }
  if (listener->sockets_.empty()) return CannotListen(address);
  return listener;
}

Listener::~Listener() {
  if (!thread_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void Listener::Start(Handler handler) {
  thread_ = std::thread(&Listener::Run, this, std::move(handler));
}

void Listener::Run(const Handler& handler) const {
  using Clock = std::chrono::steady_clock;
  std::vector<pollfd> watched = {{stop_.get(), POLLIN}};
  for (const UniqueFd& socket : sockets_) watched.push_back({socket.get(), POLLIN});
  Clock::time_point quiet_until;
  while (poll(watched.data(), watched.size(), -1) < 0 || watched.front().revents == 0) {
    for (const UniqueFd& socket : sockets_) {
      const absl::Status status = AcceptOne(socket.get(), handler);
      if (status.ok() || Clock::now() < quiet_until) continue;
      Log({Severity::kWarning, absl::StrCat("refused a connection: ", status.message())});
      quiet_until = Clock::now() + std::chrono::minutes(1);
    }
  }
}

absl::Status CannotListen(const std::string& address) {
  return Unavailable("cannot listen on ", address,
                     ": the port is in use or not allowed, or the host is not this machine");
}

}  // namespace paramd::server
