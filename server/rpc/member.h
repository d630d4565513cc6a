#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <future>
#include <list>
#include <memory>
#include <string>

#include "core/mutex.h"
#include "server/data_dir.h"
#include "server/rpc/remote_directory.h"
#include "server/shard/shard.h"
#include "transport/security/credentials.h"

namespace paramd::server {

// A shard's membership of the cluster: joins the coordinator, runs its commands, and joins again
// whenever the connection is lost. The shard's jobs stay in memory meanwhile.
class Member {
 public:
  struct Options {
    std::string coordinator;
    std::string address;  // Where trainers reach this shard.
    std::string node;     // These two are as in Hello.
    std::string node_id;
    std::filesystem::path snapshot_dir;  // Empty means the coordinator's.
    transport::Credentials credentials;
    // Receives ClusterStatus.restored when it changes, and false when this shard loses the
    // coordinator.
    std::function<void(bool)> on_restored;
  };

  Member(Options options, Shard& shard, DataDir& data_dir);

  // Returns when the shard may exit, or with the reason why it can never join.
  absl::Status Run();

  // Asks the coordinator to save the jobs and let this shard go. Any thread may call it.
  void Leave();

 private:
  class Connection;

  // Serves one connection to the coordinator. Run tries again after UNAVAILABLE, and after
  // ALREADY_EXISTS unless the index was once this daemon's.
  absl::Status Serve();
  // Returns the path by which this shard reaches the directory that the coordinator has at
  // `theirs`.
  absl::StatusOr<std::filesystem::path> FindSnapshotDir(const std::filesystem::path& theirs);
  absl::Status RunCommands(const std::shared_ptr<Connection>& connection, const DiskAccess& disk);
  void RunInBackground(std::function<void()> work);

  const Options options_;
  Shard& shard_;
  DataDir& data_dir_;
  const std::uint64_t process_id_;
  bool has_served_ = false;  // It has been in a cluster epoch.
  RemoteDirectory remote_directory_;

  Mutex mutex_;
  CondVar left_;
  bool leaving_ ABSL_GUARDED_BY(mutex_) = false;
  Connection* connection_ ABSL_GUARDED_BY(mutex_) = nullptr;
  // This work may outlast a cluster epoch, so that a hung disk cannot keep the shard from
  // rejoining.
  std::list<std::future<void>> background_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace paramd::server
