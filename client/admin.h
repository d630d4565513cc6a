#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/patience.h"
#include "paramd/v1/admin.pb.h"
#include "transport/security/credentials.h"

namespace grpc {
class Channel;
}

namespace paramd::client {

// The coordinator's one-shot calls; coordinator.proto has their contracts. Thread-safe.
class Admin {
 public:
  // `address` is shard 0's HOST:PORT. `credentials` is a directory, as in JobOptions.
  static absl::StatusOr<Admin> Connect(const std::string& address, Patience patience = {},
                                       const std::optional<std::string>& credentials = {});

  absl::StatusOr<v1::ClusterStatus> GetStatus() const;
  absl::StatusOr<v1::History> GetHistory(const std::string& job) const;
  absl::Status Resize(std::uint32_t shards) const;
  absl::Status DeleteJob(const std::string& job) const;
  absl::StatusOr<v1::SnapshotInfo> ForkJob(const std::string& job, const std::string& fork,
                                           const std::string& snapshot = "") const;

  absl::StatusOr<v1::SnapshotInfo> CreateSnapshot(const std::string& job, const std::string& name,
                                                  bool wait = true,
                                                  bool weights_only = false) const;
  absl::StatusOr<v1::SnapshotList> ListSnapshots(const std::string& job) const;
  absl::StatusOr<v1::SnapshotInfo> VerifySnapshot(const std::string& job,
                                                  const std::string& name) const;
  absl::StatusOr<v1::SnapshotInfo> RestoreSnapshot(const std::string& job, const std::string& name,
                                                   bool weights_only = false) const;
  absl::Status DeleteSnapshot(const std::string& job, const std::string& name) const;

  // These two answer within seconds, whatever state the cluster is in. DescribeWait says what `job`
  // is waiting for. With an empty name, it describes the first job that waits.
  absl::StatusOr<v1::ClusterStatus> PeekStatus() const;
  std::string DescribeWait(const std::string& job) const;

  const std::string& address() const { return address_; }
  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }
  const transport::Credentials& credentials() const { return credentials_; }

 private:
  Admin(transport::Credentials credentials, Patience patience)
      : credentials_(std::move(credentials)), patience_(std::move(patience)) {}

  absl::Status Dial(const std::string& address);

  template <typename Response, typename Method, typename Request>
  absl::StatusOr<Response> Call(Method method, const Request& request,
                                const std::string& job) const;

  std::string address_;
  transport::Credentials credentials_;
  Patience patience_;
  std::shared_ptr<grpc::Channel> channel_;
};

// Rewords gRPC's UNIMPLEMENTED for a user who gave the wrong address. Other statuses are unchanged.
absl::Status ExplainIfNoCoordinator(const absl::Status& status);

}  // namespace paramd::client
