#include "server/keeper/keeper_socket.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>

#include "core/descriptors.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::server {
namespace {

constexpr const char* kSocketName = "keeper";
constexpr int kBacklog = 8;
// A frozen process must not hold up the other for ever.
constexpr timeval kLongestWait = {.tv_sec = 10};

using Words = std::array<std::uint64_t, 2>;  // A message's kind and id.

absl::StatusOr<UniqueFd> OpenAt(const std::string& path, decltype(connect)* call) {
  UniqueFd fd(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  if (fd.valid() && call(fd.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0) {
    return fd;
  }
  if (errno == ECONNREFUSED) return NotFound("no keeper is running");
  return ErrnoError("cannot use a Unix socket in the data directory");
}

absl::StatusOr<UniqueFd> IfSameUser(UniqueFd connection) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 ||
      peer.uid != geteuid()) {
    return PermissionDenied("the keeper in the data directory is another user's");
  }
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(connection.get(), SOL_SOCKET, option, &kLongestWait, sizeof(kLongestWait));
  }
  return connection;
}

}  // namespace

absl::Status SendKeeperMessage(const UniqueFd& connection, KeeperMessage::Kind kind,
                               std::uint64_t id, std::span<const int> fds) {
  const Words words = {static_cast<std::uint64_t>(kind), id};
  return SendWithDescriptors(connection.get(), std::as_bytes(std::span(words)), fds);
}

absl::StatusOr<KeeperMessage> ReceiveKeeperMessage(const UniqueFd& connection) {
  Words words{};
  ASSIGN_OR_RETURN(
      std::vector<UniqueFd> fds,
      ReceiveWithDescriptors(connection.get(), std::as_writable_bytes(std::span(words))));
  return KeeperMessage{static_cast<KeeperMessage::Kind>(words[0]), words[1], std::move(fds)};
}

absl::StatusOr<KeeperSocket> KeeperSocket::In(const std::filesystem::path& data_dir) {
  KeeperSocket socket;
  socket.directory_ = UniqueFd(open(data_dir.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  if (!socket.directory_.valid()) return ErrnoError("cannot open " + Quoted(data_dir));
  return socket;
}

std::filesystem::path KeeperSocket::PathIn(const std::filesystem::path& data_dir) {
  return data_dir / kSocketName;
}

std::string KeeperSocket::ShortPath(const std::string& name) const {
  return absl::StrCat("/proc/self/fd/", directory_.get(), "/", name);
}

absl::StatusOr<UniqueFd> KeeperSocket::Listen() const {
  const std::string draft = ShortPath(absl::StrCat(kSocketName, "-", RandomHex()));
  ASSIGN_OR_RETURN(UniqueFd listener, OpenAt(draft, bind));
  if (chmod(draft.c_str(), 0600) == 0 && listen(listener.get(), kBacklog) == 0 &&
      rename(draft.c_str(), ShortPath(kSocketName).c_str()) == 0) {
    return listener;
  }
  absl::Status error = ErrnoError("cannot listen in the data directory");
  unlink(draft.c_str());
  return error;
}

absl::StatusOr<UniqueFd> KeeperSocket::Accept(const UniqueFd& listener) {
  UniqueFd connection(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (!connection.valid()) return ErrnoError("cannot accept a daemon");
  return IfSameUser(std::move(connection));
}

absl::StatusOr<UniqueFd> KeeperSocket::Connect() const {
  ASSIGN_OR_RETURN(UniqueFd connection, OpenAt(ShortPath(kSocketName), connect));
  return IfSameUser(std::move(connection));
}

void KeeperSocket::Remove() const { unlink(ShortPath(kSocketName).c_str()); }

std::optional<ino_t> KeeperSocket::Identity() const {
  struct stat file{};
  if (stat(ShortPath(kSocketName).c_str(), &file) != 0) return std::nullopt;
  return file.st_ino;
}

}  // namespace paramd::server
