#include "server/keeper/keeper_client.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <string_view>

#include "core/periodic.h"
#include "core/status.h"
#include "server/log.h"

namespace paramd::server {
namespace {

constexpr std::chrono::milliseconds kTendPause(250);

// The keeper gets its own session and none of the daemon's files, so that it outlives the daemon's
// process group, and nobody who reads the daemon's output waits for it.
absl::StatusOr<pid_t> Spawn(std::vector<std::string> command, const UniqueFd& listener) {
  std::vector<char*> arguments;
  for (std::string& word : std::span(command).subspan(1)) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  std::vector<char*> variables;  // The daemon's flags are left out.
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!std::string_view(*variable).starts_with("PARAMD_")) variables.push_back(*variable);
  }
  variables.push_back(nullptr);

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, listener.get(), STDIN_FILENO);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
  posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  pid_t child = 0;
  const int error = posix_spawn(&child, command.front().c_str(), &files, &attributes,
                                arguments.data(), variables.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) return ErrnoError("cannot start a process", error);
  return child;
}

}  // namespace

absl::StatusOr<std::unique_ptr<KeeperClient>> KeeperClient::Open(
    const std::filesystem::path& data_dir, std::vector<std::string> command) {
  ASSIGN_OR_RETURN(KeeperSocket socket, KeeperSocket::In(data_dir));
  return std::unique_ptr<KeeperClient>(new KeeperClient(std::move(socket), std::move(command)));
}

KeeperClient::KeeperClient(KeeperSocket socket, std::vector<std::string> command)
    : socket_(std::move(socket)),
      command_(std::move(command)),
      tender_(RunPeriodically(kTendPause, [this] { Tend(); })) {}

KeeperClient::~KeeperClient() {
  tender_ = {};
  const MutexLock lock(mutex_);
  if (held_.empty() && !children_.empty()) socket_.Remove();
}

absl::StatusOr<KeptMemory> KeeperClient::Inherit() {
  const MutexLock lock(mutex_);
  KeptMemory memory;
  absl::Status status = Connect();
  if (absl::IsNotFound(status)) return memory;
  if (status.ok()) status = SendKeeperMessage(connection_, KeeperMessage::Kind::kList);
  while (status.ok()) {
    absl::StatusOr<KeeperMessage> message = ReceiveKeeperMessage(connection_);
    status = message.status();
    if (!status.ok()) break;
    if (message->kind == KeeperMessage::Kind::kList) return memory;
    memory[message->id] = std::move(message->fds);
  }
  if (connection_.valid() && !IsConnected()) return memory;  // The keeper was just exiting.
  return status;
}

void KeeperClient::Hold(std::uint64_t id, std::vector<int> fds) {
  const MutexLock lock(mutex_);
  const std::vector<int>& held = held_[id] = std::move(fds);
  Note(status_.ok() && IsConnected()
           ? SendKeeperMessage(connection_, KeeperMessage::Kind::kHold, id, held)
           : HandOverAll());
}

void KeeperClient::Release(std::uint64_t id) {
  const MutexLock lock(mutex_);
  held_.erase(id);
  // A keeper that has missed this is replaced, or it would offer the copy to a successor.
  if (IsConnected()) Note(SendKeeperMessage(connection_, KeeperMessage::Kind::kRelease, id));
}

absl::Status KeeperClient::status() {
  const MutexLock lock(mutex_);
  return status_;
}

void KeeperClient::Tend() {
  const MutexLock lock(mutex_);
  std::erase_if(children_, [](pid_t child) { return waitpid(child, nullptr, WNOHANG) != 0; });
  if (!held_.empty() && !(status_.ok() && IsConnected())) Note(HandOverAll());
}

bool KeeperClient::IsConnected() const {
  pollfd ended{.fd = connection_.get(), .events = POLLRDHUP};
  return connection_.valid() && poll(&ended, 1, 0) == 0 && socket_.Identity() == identity_;
}

absl::Status KeeperClient::Connect() {
  identity_ = socket_.Identity();
  ASSIGN_OR_RETURN(connection_, socket_.Connect());
  return absl::OkStatus();
}

absl::Status KeeperClient::HandOverAll() {
  const bool has_failed = IsConnected();
  const UniqueFd earlier = std::move(connection_);
  if (has_failed || !Connect().ok()) RETURN_IF_ERROR(StartKeeper());
  for (const auto& [id, fds] : held_) {
    RETURN_IF_ERROR(SendKeeperMessage(connection_, KeeperMessage::Kind::kHold, id, fds));
  }
  // If this fails, that keeper is dead, or will find its socket replaced.
  if (earlier.valid() && !has_failed) {
    SendKeeperMessage(earlier, KeeperMessage::Kind::kReleaseAll).IgnoreError();
  }
  return absl::OkStatus();
}

// Descriptors that wait in the socket keep their memory too, so nothing waits for the new process.
absl::Status KeeperClient::StartKeeper() {
  ASSIGN_OR_RETURN(const UniqueFd listener, socket_.Listen());
  RETURN_IF_ERROR(Connect());
  ASSIGN_OR_RETURN(const pid_t child, Spawn(command_, listener));
  children_.push_back(child);
  return absl::OkStatus();
}

void KeeperClient::Note(const absl::Status& status) {
  const absl::Status now = Annotate(status, "it has no keeper");
  if (status_.ok() && !now.ok()) {
    Log({Severity::kWarning,
         absl::StrCat("this daemon's memory would not outlive it, since ", now.message())});
  }
  status_ = now;
}

}  // namespace paramd::server
