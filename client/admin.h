#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/patience.h"
#include "paramd/v1/admin.pb.h"

namespace grpc {
class Channel;
}

namespace paramd::client {

// The coordinator's one-shot calls; coordinator.proto has their contracts. Thread-safe.
class Admin {
 public:
  // `address` is shard 0's HOST:PORT.
  static absl::StatusOr<Admin> Connect(const std::string& address, Patience patience = {});

  absl::StatusOr<v1::ClusterStatus> GetStatus() const;
  absl::StatusOr<v1::History> GetHistory(const std::string& job) const;
  absl::Status DeleteJob(const std::string& job) const;

  absl::StatusOr<v1::SnapshotInfo> CreateSnapshot(const std::string& job, const std::string& name,
                                                  bool wait = true) const;
  absl::StatusOr<v1::SnapshotList> ListSnapshots(const std::string& job) const;
  absl::StatusOr<v1::SnapshotInfo> VerifySnapshot(const std::string& job,
                                                  const std::string& name) const;
  absl::StatusOr<v1::SnapshotInfo> RestoreSnapshot(const std::string& job, const std::string& name,
                                                   bool weights_only = false) const;
  absl::Status DeleteSnapshot(const std::string& job, const std::string& name) const;

  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }

 private:
  Admin(std::shared_ptr<grpc::Channel> channel, Patience patience)
      : channel_(std::move(channel)), patience_(std::move(patience)) {}

  std::shared_ptr<grpc::Channel> channel_;
  Patience patience_;
};

}  // namespace paramd::client
