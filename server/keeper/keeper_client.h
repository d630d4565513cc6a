#pragma once

#include <sys/types.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "core/mutex.h"
#include "server/keeper/keeper.h"
#include "server/keeper/keeper_socket.h"

namespace paramd::server {

// A daemon's side of its keeper. Whenever it has memory and no keeper, it starts one and hands
// everything over. What is held when this is destroyed stays with the keeper.
class KeeperClient final : public Keeper {
 public:
  // `command` starts a keeper: the program's path, and then its arguments from the name on.
  static absl::StatusOr<std::unique_ptr<KeeperClient>> Open(const std::filesystem::path& data_dir,
                                                            std::vector<std::string> command);
  ~KeeperClient() override;

  // Returns what the predecessor left. It stays with the keeper until it is released. Call this
  // first, and once.
  absl::StatusOr<KeptMemory> Inherit();

  void Hold(std::uint64_t id, std::vector<int> fds) override;
  void Release(std::uint64_t id) override;
  absl::Status status() override;

 private:
  KeeperClient(KeeperSocket socket, std::vector<std::string> command);

  void Tend();
  bool IsConnected() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Connect() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status HandOverAll() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status StartKeeper() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Note(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const KeeperSocket socket_;
  const std::vector<std::string> command_;

  Mutex mutex_;
  std::map<std::uint64_t, std::vector<int>> held_ ABSL_GUARDED_BY(mutex_);
  UniqueFd connection_ ABSL_GUARDED_BY(mutex_);
  std::optional<ino_t> identity_ ABSL_GUARDED_BY(mutex_);  // The socket's, when it was connected.
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  std::vector<pid_t> children_ ABSL_GUARDED_BY(mutex_);
  std::jthread tender_;
};

}  // namespace paramd::server
