#include "server/keeper/keeper_process.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include <csignal>

#include "core/file.h"
#include "core/status.h"
#include "server/keeper/keeper_socket.h"

namespace paramd::server {
namespace {

constexpr int kLookMs = 200;

bool IsListening(int fd) {
  int listens = 0;
  socklen_t size = sizeof(listens);
  return getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) == 0 && listens != 0;
}

bool AwaitReadable(const UniqueFd& fd) {
  pollfd wanted{.fd = fd.get(), .events = POLLIN};
  return poll(&wanted, 1, kLookMs) > 0;
}

// The signals are blocked, so they stay pending.
bool WasToldToStop() {
  sigset_t pending;
  sigpending(&pending);
  return sigismember(&pending, SIGTERM) == 1 || sigismember(&pending, SIGINT) == 1;
}

void List(const UniqueFd& daemon, const KeptMemory& memory) {
  using Kind = KeeperMessage::Kind;
  for (const auto& [id, fds] : memory) {
    std::vector<int> numbers;
    for (const UniqueFd& fd : fds) numbers.push_back(fd.get());
    if (!SendKeeperMessage(daemon, Kind::kHold, id, numbers).ok()) return;
  }
  SendKeeperMessage(daemon, Kind::kList).IgnoreError();  // A dead daemon shows in the next read.
}

// Returns when the daemon has gone, or the keeper should stop.
void ServeDaemon(const UniqueFd& daemon, KeptMemory& memory) {
  using Kind = KeeperMessage::Kind;
  while (!WasToldToStop()) {
    if (!AwaitReadable(daemon)) continue;
    absl::StatusOr<KeeperMessage> message = ReceiveKeeperMessage(daemon);
    if (!message.ok()) return;
    if (message->kind == Kind::kHold) memory[message->id] = std::move(message->fds);
    if (message->kind == Kind::kRelease) memory.erase(message->id);
    if (message->kind == Kind::kReleaseAll) memory.clear();
    if (message->kind == Kind::kList) List(daemon, memory);
  }
}

// Serves one daemon after another, until the socket is no longer this keeper's or it should stop.
void Keep(const KeeperSocket& socket, const UniqueFd& listener, bool stays_idle,
          std::chrono::duration<double> patience) {
  using Clock = std::chrono::steady_clock;
  KeptMemory memory;
  const std::optional<ino_t> identity = socket.Identity();
  for (Clock::time_point left = Clock::now();;) {
    if (AwaitReadable(listener)) {
      if (const absl::StatusOr<UniqueFd> daemon = KeeperSocket::Accept(listener); daemon.ok()) {
        ServeDaemon(*daemon, memory);
        left = Clock::now();
      }
    }
    if (Clock::now() - left > patience) memory.clear();
    if (WasToldToStop() || !identity || socket.Identity() != identity) return;
    if (memory.empty() && !stays_idle) return;
  }
}

}  // namespace

absl::Status RunKeeper(const std::filesystem::path& data_dir,
                       std::chrono::duration<double> patience) {
  prctl(PR_SET_NAME, "shard-keeper");  // So that `pkill paramd` spares it.
  const bool is_child = IsListening(STDIN_FILENO);
  if (!is_child) RETURN_IF_ERROR(CreateDirectories(data_dir, Visibility::kPrivate));
  ASSIGN_OR_RETURN(const KeeperSocket socket, KeeperSocket::In(data_dir));
  if (is_child) Keep(socket, UniqueFd(STDIN_FILENO), /*stays_idle=*/false, patience);
  while (!is_child && !WasToldToStop()) {
    ASSIGN_OR_RETURN(const UniqueFd listener, socket.Listen());
    Keep(socket, listener, /*stays_idle=*/true, patience);
  }
  return absl::OkStatus();
}

}  // namespace paramd::server
