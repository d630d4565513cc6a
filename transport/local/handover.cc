#include "transport/local/handover.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>

#include "core/descriptors.h"
#include "core/machine.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::transport {
namespace {

constexpr int kBacklog = 16;
constexpr int kSocketFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;
constexpr const char* kNamePrefix = "paramd-";
constexpr std::size_t kLongestName = sizeof(sockaddr_un::sun_path) - 1;

bool IsPath(const std::string& name) { return name.starts_with('/'); }

// A path ends with a zero, and an abstract name starts with one.
class SocketAddress {
 public:
  explicit SocketAddress(const std::string& name)
      : length_(offsetof(sockaddr_un, sun_path) + 1 +
                name.copy(&address_.sun_path[IsPath(name) ? 0 : 1], kLongestName)) {}

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }
  socklen_t length() const { return length_; }

 private:
  sockaddr_un address_{.sun_family = AF_UNIX};
  socklen_t length_;
};

absl::StatusOr<UniqueFd> NewSocket() {
  UniqueFd fd(socket(AF_UNIX, SOCK_SEQPACKET | kSocketFlags, 0));
  if (!fd.valid()) return ErrnoError("cannot create a Unix socket");
  return fd;
}

}  // namespace

absl::StatusOr<Offer> Offer::Make(const std::filesystem::path& directory) {
  Offer offer;
  offer.socket_name_ = directory / (kNamePrefix + RandomHex());
  if (offer.socket_name_.size() > kLongestName) {
    return InvalidArgument("the path ", Quoted(directory), " is too long to hold sockets");
  }
  offer.token_ = RandomHex() + RandomHex() + BootId();
  ASSIGN_OR_RETURN(offer.listener_, NewSocket());
  const SocketAddress address(offer.socket_name_);
  if (bind(offer.listener_.get(), address.get(), address.length()) != 0 ||
      listen(offer.listener_.get(), kBacklog) != 0) {
    return ErrnoError("cannot listen on a Unix socket");
  }
  if (directory.empty()) return offer;
  offer.socket_file_ = {nullptr, [path = offer.socket_name_](void*) { unlink(path.c_str()); }};
  // The trainer may be another user. The token guards the descriptors.
  if (chmod(offer.socket_name_.c_str(), 0666) != 0) return ErrnoError("cannot share a Unix socket");
  return offer;
}

absl::Status Offer::Send(std::span<const int> fds) const {
  for (int tried = 0; tried <= kBacklog; ++tried) {
    const UniqueFd connection(accept4(listener_.get(), nullptr, nullptr, kSocketFlags));
    if (!connection.valid()) break;
    std::string token(token_.size(), '\0');
    if (recv(connection.get(), token.data(), token.size(), 0) < 0 || token != token_) continue;
    return Annotate(SendWithDescriptors(connection.get(), std::array<std::byte, 1>(), fds),
                    "the trainer cannot be given shared memory");
  }
  return FailedPrecondition("no connection to the shard's Unix socket brought the token");
}

absl::StatusOr<UniqueFd> ConnectToOffer(const std::string& socket_name, const std::string& token) {
  const std::string name =
      IsPath(socket_name) ? socket_name.substr(socket_name.rfind('/') + 1) : socket_name;
  if (!name.starts_with(kNamePrefix) || socket_name.size() > kLongestName) {
    return FailedPrecondition("the shard offered no socket of its own");
  }
  ASSIGN_OR_RETURN(UniqueFd connection, NewSocket());
  const SocketAddress address(socket_name);
  // On another host, any user could listen under that name, and would be sent the token.
  if (!token.ends_with(BootId()) ||
      connect(connection.get(), address.get(), address.length()) != 0) {
    return FailedPrecondition("the shard is on another host, or ",
                              IsPath(socket_name) ? "its --shm-socket-dir is not mounted here"
                                                  : "in another network namespace");
  }
  if (send(connection.get(), token.data(), token.size(), MSG_NOSIGNAL) < 0) {
    return ErrnoError("cannot write to the shard's Unix socket");
  }
  return connection;
}

absl::StatusOr<std::vector<UniqueFd>> ReceiveDescriptors(const UniqueFd& connection,
                                                         std::size_t count) {
  std::array<std::byte, 1> unused{};
  absl::StatusOr<std::vector<UniqueFd>> fds = ReceiveWithDescriptors(connection.get(), unused);
  RETURN_IF_ERROR(Annotate(fds.status(), "the shard's shared memory cannot be had"));
  if (fds->size() != count) return FailedPrecondition("the shard sent no shared memory");
  return fds;
}

}  // namespace paramd::transport
