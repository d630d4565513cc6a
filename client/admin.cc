#include "client/admin.h"

#include <thread>

#include "client/fork_guard.h"
#include "client/waiter.h"
#include "core/spec.h"
#include "core/status.h"
#include "core/text.h"
#include "grpcpp/channel.h"
#include "paramd/v1/coordinator.grpc.pb.h"
#include "transport/grpc/channel.h"

namespace paramd::client {
namespace {

using Stub = v1::Coordinator::Stub;

std::chrono::system_clock::time_point After(std::chrono::milliseconds delay) {
  return std::chrono::system_clock::now() + delay;
}

v1::JobRequest JobRequest(const std::string& job) {
  v1::JobRequest request;
  request.set_job(job);
  return request;
}

v1::SnapshotRequest SnapshotRequest(const std::string& job, const std::string& name,
                                    bool weights_only = false) {
  v1::SnapshotRequest request;
  request.set_job(job);
  request.set_name(name);
  request.set_weights_only(weights_only);
  return request;
}

// Protobuf would refuse a name that is not UTF-8, but without saying which name.
template <typename Request>
absl::Status ValidateNames(const Request& request) {
  if constexpr (requires { request.job(); }) RETURN_IF_ERROR(ValidateName("job", request.job()));
  if constexpr (requires { request.name(); }) {
    if (!request.name().empty()) return ValidateName("snapshot", request.name());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Admin> Admin::Connect(const std::string& address, Patience patience,
                                     const std::optional<std::string>& credentials) {
  RETURN_IF_ERROR(CheckNotForked());
  ASSIGN_OR_RETURN(transport::Credentials found, transport::FindCredentials(credentials));
  Admin admin(std::move(found), std::move(patience));
  RETURN_IF_ERROR(admin.Dial(address));
  return admin;
}

absl::Status Admin::Dial(const std::string& address) {
  using Clock = std::chrono::steady_clock;
  address_ = address;
  Clock::time_point dialled;
  std::string cause;
  bool has_dialled = false;
  Patience connecting = patience_;
  connecting.timeout = patience_.connect_timeout;
  const Waiter waiter(connecting, [&] {
    return absl::StrCat("no paramd answers at ", address, cause.empty() ? "" : ": ", cause);
  });
  return waiter.Wait([&](std::chrono::milliseconds longest) -> std::optional<absl::Status> {
    if (!channel_) {
      const auto fresh = transport::NewChannel(address, credentials_);
      if (!fresh.ok()) {
        // Credentials that were good before may be in the middle of a rotation.
        const bool may_pass = absl::IsUnavailable(fresh.status()) ||
                              (has_dialled && !transport::IsRefusal(fresh.status()));
        if (!may_pass) return fresh.status();
        cause = std::string(fresh.status().message());
        std::this_thread::sleep_for(longest);
        return std::nullopt;
      }
      channel_ = *fresh;
      dialled = Clock::now();
      has_dialled = true;
    }
    if (channel_->WaitForConnected(After(longest))) return absl::OkStatus();
    const bool failed = channel_->GetState(false) == GRPC_CHANNEL_TRANSIENT_FAILURE;
    if (failed) cause = transport::ExplainConnectFailure(PeekStatus().status(), credentials_);
    // A replaced pod has a new address. gRPC would wait 20 s for the old one, and up to two minutes
    // before it looks up a missing name again. A new channel also reads rotated certificates.
    if (Clock::now() - dialled > std::chrono::seconds(failed ? 1 : 5)) channel_.reset();
    return std::nullopt;
  });
}

template <typename Response, typename Method, typename Request>
absl::StatusOr<Response> Admin::Call(Method method, const Request& request,
                                     const std::string& job) const {
  RETURN_IF_ERROR(CheckNotForked());
  RETURN_IF_ERROR(ValidateNames(request));
  Stub stub(channel_);
  grpc::CompletionQueue events;
  grpc::ClientContext context;
  Response response;
  grpc::Status status;
  const auto call = (stub.*method)(&context, request, &events);
  call->Finish(&response, &status, &status);
  void* tag = nullptr;
  bool ok = false;
  const Waiter waiter(patience_, [&] { return DescribeWait(job); });
  const absl::Status waited = waiter.Wait([&](std::chrono::milliseconds longest) {
    const bool done =
        events.AsyncNext(&tag, &ok, After(longest)) == grpc::CompletionQueue::GOT_EVENT;
    return done ? std::optional(absl::OkStatus()) : std::nullopt;
  });
  if (!waited.ok()) context.TryCancel();
  events.Shutdown();
  while (events.Next(&tag, &ok)) {
  }
  RETURN_IF_ERROR(waited);
  RETURN_IF_ERROR(ExplainIfNoCoordinator(transport::FromGrpc(status)));
  return response;
}

absl::StatusOr<v1::ClusterStatus> Admin::PeekStatus() const {
  grpc::ClientContext context;
  context.set_deadline(After(std::chrono::seconds(2)));
  v1::ClusterStatus cluster;
  RETURN_IF_ERROR(transport::FromGrpc(Stub(channel_).GetStatus(&context, {}, &cluster)));
  return cluster;
}

std::string Admin::DescribeWait(const std::string& job) const {
  const absl::StatusOr<v1::ClusterStatus> cluster = PeekStatus();
  if (!cluster.ok()) return "the coordinator does not answer";
  for (const v1::JobStatus& status : cluster->jobs()) {
    if ((job.empty() || status.name() == job) && !status.detail().empty()) {
      return absl::StrCat("job ", Quoted(status.name()), ": ", status.detail());
    }
  }
  if (job.empty()) return "a shard is slow to answer";
  return absl::StrCat("job ", Quoted(job), " waits for no trainer; a shard is slow to answer");
}

absl::StatusOr<v1::ClusterStatus> Admin::GetStatus() const {
  return Call<v1::ClusterStatus>(&Stub::AsyncGetStatus, v1::GetStatusRequest(), "");
}

absl::StatusOr<v1::History> Admin::GetHistory(const std::string& job) const {
  return Call<v1::History>(&Stub::AsyncGetHistory, JobRequest(job), job);
}

absl::Status Admin::Resize(std::uint32_t shards) const {
  v1::ResizeRequest request;
  request.set_shards(shards);
  return Call<v1::Done>(&Stub::AsyncResize, request, "").status();
}

absl::Status Admin::DeleteJob(const std::string& job) const {
  return Call<v1::Done>(&Stub::AsyncDeleteJob, JobRequest(job), job).status();
}

absl::StatusOr<v1::SnapshotInfo> Admin::ForkJob(const std::string& job, const std::string& fork,
                                                const std::string& snapshot) const {
  v1::ForkRequest request;
  request.set_job(job);
  request.set_fork(fork);
  request.set_snapshot(snapshot);
  return Call<v1::SnapshotInfo>(&Stub::AsyncForkJob, request, job);
}

absl::StatusOr<v1::SnapshotInfo> Admin::CreateSnapshot(const std::string& job,
                                                       const std::string& name, bool wait,
                                                       bool weights_only) const {
  v1::CreateSnapshotRequest request;
  request.set_job(job);
  request.set_name(name);
  request.set_background(!wait);
  request.set_weights_only(weights_only);
  return Call<v1::SnapshotInfo>(&Stub::AsyncCreateSnapshot, request, job);
}

absl::StatusOr<v1::SnapshotList> Admin::ListSnapshots(const std::string& job) const {
  return Call<v1::SnapshotList>(&Stub::AsyncListSnapshots, JobRequest(job), job);
}

absl::StatusOr<v1::SnapshotInfo> Admin::VerifySnapshot(const std::string& job,
                                                       const std::string& name) const {
  return Call<v1::SnapshotInfo>(&Stub::AsyncVerifySnapshot, SnapshotRequest(job, name), job);
}

absl::StatusOr<v1::SnapshotInfo> Admin::RestoreSnapshot(const std::string& job,
                                                        const std::string& name,
                                                        bool weights_only) const {
  return Call<v1::SnapshotInfo>(&Stub::AsyncRestoreSnapshot,
                                SnapshotRequest(job, name, weights_only), job);
}

absl::Status Admin::DeleteSnapshot(const std::string& job, const std::string& name) const {
  return Call<v1::Done>(&Stub::AsyncDeleteSnapshot, SnapshotRequest(job, name), job).status();
}

absl::Status ExplainIfNoCoordinator(const absl::Status& status) {
  if (!absl::IsUnimplemented(status)) return status;
  return FailedPrecondition("the server at this address is no coordinator; use shard 0's address");
}

}  // namespace paramd::client
