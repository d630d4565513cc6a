#include "server/rpc/coordinator_service.h"

#include <future>
#include <map>
#include <thread>

#include "core/mutex.h"
#include "core/periodic.h"
#include "core/random.h"
#include "core/status.h"
#include "core/worker_pool.h"
#include "paramd/v1/coordinator.grpc.pb.h"
#include "server/rpc/outbox.h"
#include "server/security/read_only.h"
#include "transport/grpc/channel.h"

namespace paramd::server {
namespace {

using grpc::ServerContext;
using transport::ToGrpc;

template <typename Result>
grpc::Status Respond(absl::StatusOr<Result> result, Result* response) {
  if (!result.ok()) return ToGrpc(result.status());
  *response = *std::move(result);
  return grpc::Status::OK;
}

// No weight depends on the catalog, so training goes on after it fails.
void LogIfFailed(const absl::Status& status) {
  if (!status.ok()) Log({Severity::kError, std::string(status.message())});
}

// A refused Attach ends the session, as the coordinator's own refusals do.
v1::CoordinatorMessage Refusal(const v1::TrainerMessage& request, const absl::Status& reason) {
  v1::CoordinatorMessage refusal;
  if (!request.has_attach()) refusal.set_id(request.id());
  *refusal.mutable_error() = ToProto(reason);
  return refusal;
}

class CoordinatorService final : public v1::Coordinator::Service, private Effects {
 public:
  CoordinatorService(const Settings& settings, std::unique_ptr<Catalog> catalog,
                     const CatalogContents& contents, snapshot::Store store,
                     transport::Admission& admission, Gate& gate, std::uint64_t seed)
      : catalog_(std::move(catalog)),
        store_(std::move(store)),
        admission_(admission),
        gate_(gate),
        coordinator_(*this, settings, contents, seed),
        ticker_(RunPeriodically(Coordinator::kTick, [this] { Feed([this] { Tick(); }); })) {}

  grpc::Status Session(
      ServerContext* context,
      grpc::ServerReaderWriter<v1::CoordinatorMessage, v1::TrainerMessage>* stream) override {
    const auto ticket = admission_.AdmitStream();
    if (!ticket.ok()) return ToGrpc(ticket.status());
    Outbox<v1::CoordinatorMessage> outbox(*context, *stream);
    PeerId peer = 0;
    Feed([&] { trainers_[peer = ++last_peer_] = &outbox; });
    const bool may_write = gate_.MayWrite(*context);
    for (v1::TrainerMessage message; stream->Read(&message);) {
      const absl::Status allowed = may_write ? absl::OkStatus() : RestrictToReading(message);
      if (allowed.ok()) {
        Feed([&] { coordinator_.OnTrainerMessage(peer, message); });
      } else {
        gate_.CountRefusal();
        outbox.Send(Refusal(message, allowed));
      }
    }
    Feed([&] {
      trainers_.erase(peer);
      coordinator_.OnTrainerGone(peer);
    });
    return grpc::Status::OK;
  }

  grpc::Status Join(ServerContext* context,
                    grpc::ServerReaderWriter<v1::Command, v1::ShardMessage>* stream) override {
    v1::ShardMessage message;
    if (!stream->Read(&message) || message.hello().snapshot_dir_id() != store_.id()) {
      return ToGrpc(
          InvalidArgument("this shard does not share the coordinator's snapshot "
                          "directory, which is ",
                          store_.root().string(), " there; check --snapshot-dir"));
    }
    const std::uint32_t shard = message.hello().index();
    Outbox<v1::Command> outbox(*context, *stream);
    const JoinedShard joining{&outbox, context, gate_.Watch(*context)};
    Feed([&] {
      if (!coordinator_.Displaces(message.hello())) return;
      shards_.at(shard).call->TryCancel();
      Remove(shard);
    });
    absl::Status joined;
    Feed([&] {
      joined = coordinator_.OnShardHello(message.hello());
      if (!joined.ok()) return;
      shards_[shard] = joining;
      TellRestored(outbox);
    });
    if (!joined.ok()) return ToGrpc(joined);
    const auto is_current = [&] {
      return shards_.contains(shard) && shards_[shard].call == context;
    };
    while (stream->Read(&message)) {
      Feed([&] {
        if (is_current()) coordinator_.OnShardMessage(shard, message);
      });
    }
    Feed([&] {
      if (is_current()) Remove(shard);
    });
    return grpc::Status::OK;
  }

  grpc::Status Identify(ServerContext* /*context*/, const v1::Done* /*request*/,
                        v1::Identity* response) override {
    response->set_id(identity_);
    return grpc::Status::OK;
  }

  grpc::Status GetStatus(ServerContext* /*context*/, const v1::GetStatusRequest* /*request*/,
                         v1::ClusterStatus* response) override {
    *response = Status();
    return grpc::Status::OK;
  }

  v1::ClusterStatus Status() {
    v1::ClusterStatus status;
    Feed([&] { status = coordinator_.GetStatus(); });
    status.set_snapshot_dir(store_.root());
    return status;
  }

  grpc::Status GetHistory(ServerContext* context, const v1::JobRequest* request,
                          v1::History* response) override {
    v1::SnapshotList unused;
    const grpc::Status exists = ListSnapshots(context, request, &unused);
    return exists.ok() ? Respond(catalog_->History(request->job()), response) : exists;
  }

  grpc::Status ListSnapshots(ServerContext* /*context*/, const v1::JobRequest* request,
                             v1::SnapshotList* response) override {
    absl::StatusOr<v1::SnapshotList> list;
    Feed([&] { list = coordinator_.ListSnapshots(request->job()); });
    return Respond(std::move(list), response);
  }

  grpc::Status Resize(ServerContext* /*context*/, const v1::ResizeRequest* request,
                      v1::Done* response) override {
    return Call(&Coordinator::Resize, *request, response);
  }

  grpc::Status DeleteJob(ServerContext* /*context*/, const v1::JobRequest* request,
                         v1::Done* response) override {
    return Call(&Coordinator::DeleteJob, *request, response);
  }

  grpc::Status CreateSnapshot(ServerContext* /*context*/, const v1::CreateSnapshotRequest* request,
                              v1::SnapshotInfo* response) override {
    return Call(&Coordinator::CreateSnapshot, *request, response);
  }

  grpc::Status ForkJob(ServerContext* /*context*/, const v1::ForkRequest* request,
                       v1::SnapshotInfo* response) override {
    return Call(&Coordinator::ForkJob, *request, response);
  }

  grpc::Status VerifySnapshot(ServerContext* /*context*/, const v1::SnapshotRequest* request,
                              v1::SnapshotInfo* response) override {
    return Call(&Coordinator::VerifySnapshot, *request, response);
  }

  grpc::Status RestoreSnapshot(ServerContext* /*context*/, const v1::SnapshotRequest* request,
                               v1::SnapshotInfo* response) override {
    return Call(&Coordinator::RestoreSnapshot, *request, response);
  }

  grpc::Status DeleteSnapshot(ServerContext* /*context*/, const v1::SnapshotRequest* request,
                              v1::Done* response) override {
    return Call(&Coordinator::DeleteSnapshot, *request, response);
  }

 private:
  struct JoinedShard {
    Outbox<v1::Command>* outbox = nullptr;
    ServerContext* call = nullptr;
    std::shared_ptr<const Gate::Pass> pass;
  };

  void Remove(std::uint32_t shard) {
    shards_.erase(shard);
    coordinator_.OnShardGone(shard);
  }

  // Cutting a shard off at once would cost the jobs their unsaved steps. So one whose token is
  // revoked counts as leaving, and SendToShard cuts it off in place of dismissing it.
  void Tick() {
    for (const auto& [index, shard] : shards_) {
      if (!shard.pass->revoked()) continue;
      v1::ShardMessage message;
      message.mutable_leaving();
      coordinator_.OnShardMessage(index, message);
    }
    if (store_.displaced()) coordinator_.OnDisplaced();
    coordinator_.OnTick();
  }

  // Runs `event` under the lock. Every event enters the state machine here, so the effects below
  // also run under the lock.
  void Feed(const std::function<void()>& event) {
    const MutexLock lock(mutex_);
    coordinator_.SetTime(std::chrono::system_clock::now());
    event();
    coordinator_.Run();
    if (restored_ == coordinator_.restored()) return;
    restored_ = !restored_;
    for (const auto& [index, shard] : shards_) TellRestored(*shard.outbox);
  }

  void TellRestored(Outbox<v1::Command>& shard) const {
    v1::Command command;
    command.mutable_standing()->set_restored(restored_);
    shard.Send(command);
  }

  template <typename Method, typename Request, typename Result>
  grpc::Status Call(Method method, const Request& request, Result* response) {
    const auto ticket = admission_.AdmitCall();
    if (!ticket.ok()) return ToGrpc(ticket.status());
    const auto promise = std::make_shared<std::promise<absl::StatusOr<Result>>>();
    std::future<absl::StatusOr<Result>> result = promise->get_future();
    Feed([&] {
      (coordinator_.*method)(request, [promise](absl::StatusOr<Result> value) {
        promise->set_value(std::move(value));
      });
    });
    return Respond(result.get(), response);
  }

  void SendToTrainer(PeerId trainer, const v1::CoordinatorMessage& message) override {
    if (trainers_.contains(trainer)) trainers_[trainer]->Send(message);
  }

  void SendToShard(std::uint32_t shard, const v1::Command& command) override {
    if (!shards_.contains(shard)) return;
    const JoinedShard& joined = shards_[shard];
    if (command.has_dismiss() && joined.pass->revoked()) return joined.call->TryCancel();
    joined.outbox->Send(command);
  }

  void CutOffShard(std::uint32_t shard) override { shards_.at(shard).call->TryCancel(); }

  void UseDisk(std::uint64_t id, std::function<void(const snapshot::Store&)> work) override {
    disk_.Post([this, id, work = std::move(work)] {
      work(store_);
      Feed([&] { coordinator_.OnDiskDone(id); });
    });
  }

  void CatalogEpoch(std::uint64_t number) override { LogIfFailed(catalog_->PutEpoch(number)); }
  void CatalogSize(const v1::ClusterSize& size) override { LogIfFailed(catalog_->PutSize(size)); }
  void CatalogJob(const v1::CatalogEntry& entry) override { LogIfFailed(catalog_->PutJob(entry)); }
  void CatalogStep(const std::string& job, const v1::StepOutcome& outcome) override {
    LogIfFailed(catalog_->PutStep(job, outcome));
  }
  void ForgetJob(const std::string& job) override { LogIfFailed(catalog_->DeleteJob(job)); }

  void Log(const LogEntry& entry) override { server::Log(entry); }

  const std::uint64_t identity_ = RandomId();
  const std::unique_ptr<Catalog> catalog_;
  const snapshot::Store store_;
  transport::Admission& admission_;
  Gate& gate_;

  Mutex mutex_;            // Guards the next five members. Feed holds it.
  bool restored_ = false;  // The value that the shards were last told.
  PeerId last_peer_ = 0;
  std::map<PeerId, Outbox<v1::CoordinatorMessage>*> trainers_;
  std::map<std::uint32_t, JoinedShard> shards_;
  Coordinator coordinator_;

  // The threads come last, since they use the other members.
  WorkerPool disk_{kDiskThreads};
  std::jthread ticker_;
};

}  // namespace

absl::StatusOr<RunningCoordinator> StartCoordinator(const Settings& settings,
                                                    std::unique_ptr<Catalog> catalog,
                                                    snapshot::Store store,
                                                    transport::Admission& admission, Gate& gate) {
  ASSIGN_OR_RETURN(const CatalogContents contents, catalog->Contents());
  auto service = std::make_unique<CoordinatorService>(
      settings, std::move(catalog), contents, std::move(store), admission, gate, RandomId());
  auto status = std::bind_front(&CoordinatorService::Status, service.get());
  return RunningCoordinator{std::move(service), status};
}

}  // namespace paramd::server
