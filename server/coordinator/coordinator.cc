// Routes trainers' messages and one-shot calls to their jobs. membership.cc has the shards' side.
#include "server/coordinator/coordinator.h"

#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/access.h"
#include "server/coordinator/snapshots.h"

namespace paramd::server {

Coordinator::Coordinator(Effects& effects, std::uint32_t shard_count,
                         const Recollection& recollection, std::uint64_t seed)
    : cluster_(effects, shard_count, seed) {
  cluster_.epoch.set_number(recollection.epoch);
  for (const v1::CatalogEntry& entry : recollection.jobs) {
    Job& job = JobNamed(entry.job());
    job.presence = Job::Presence::kOffline;
    job.snapshots = entry.snapshots();
    job.state.set_step(entry.step());
  }
}

void Coordinator::Run() {
  Phase before{};
  do {
    before = phase_;
    if (phase_ == Phase::kServing || phase_ == Phase::kStopping) {
      for (auto& [name, job] : jobs_) job.RunOperations();
    }
    RunMembership();
  } while (phase_ != before);
  std::erase_if(jobs_, [](const auto& entry) {
    return entry.second.presence == Job::Presence::kAbsent && entry.second.idle();
  });
}

Job& Coordinator::JobNamed(const std::string& name) {
  return jobs_.try_emplace(name, cluster_, name).first->second;
}

Job* Coordinator::JobOf(PeerId peer) {
  const auto session = sessions_.find(peer);
  if (session == sessions_.end()) return nullptr;
  const auto job = jobs_.find(session->second);
  return job != jobs_.end() && job->second.trainers.contains(peer) ? &job->second : nullptr;
}

absl::Status Coordinator::OpenSession(PeerId peer, const v1::TrainerMessage& message) {
  if (!message.has_attach()) return FailedPrecondition("the first request must be an Attach");
  const v1::TrainerMessage::Attach& attach = message.attach();
  RETURN_IF_ERROR(ValidateName("job", attach.job()));
  if (attach.label().size() > kMaxTensorNameBytes) return InvalidArgument("the label is too long");
  if (attach.has_spec()) RETURN_IF_ERROR(ValidateSpec(attach.spec()));
  if (phase_ == Phase::kStopping) return Unavailable("the cluster is stopping");
  if (jobs_.size() >= kMaxJobs && !jobs_.contains(attach.job())) {
    return ResourceExhausted("a cluster holds at most ", kMaxJobs, " jobs; delete one");
  }
  sessions_[peer] = attach.job();
  Attach(JobNamed(attach.job()), {peer, message.id()}, attach);
  return absl::OkStatus();
}

void Coordinator::OnTrainerMessage(PeerId peer, const v1::TrainerMessage& message) {
  if (Job* job = JobOf(peer)) {
    HandleTrainerMessage(*job, peer, message);
  } else if (!sessions_.contains(peer)) {  // Otherwise it has been told that its session is over.
    if (const absl::Status status = OpenSession(peer, message); !status.ok()) {
      v1::CoordinatorMessage refusal;
      *refusal.mutable_error() = ToProto(status);
      cluster_.effects().SendToTrainer(peer, refusal);
    }
  }
}

void Coordinator::OnTrainerGone(PeerId peer) {
  if (Job* job = JobOf(peer)) HandleTrainerGone(*job, peer);
  sessions_.erase(peer);
}

v1::ClusterStatus Coordinator::GetStatus() const {
  v1::ClusterStatus status;
  status.set_version(PARAMD_VERSION);
  status.set_epoch(cluster_.epoch.number());
  status.set_ready(phase_ == Phase::kServing);
  for (std::uint32_t index = 0; index < cluster_.size(); ++index) {
    v1::ShardStatus& shard = *status.add_shards();
    shard.set_index(index);
    if (const auto& member = cluster_.members[index]) {
      shard.set_up(true);
      shard.set_address(member->hello.address());
      shard.set_limit_bytes(member->hello.limit_bytes());
      shard.set_device(member->hello.device());
      shard.set_gpu_limit_bytes(member->hello.gpu_limit_bytes());
    }
    for (const auto& [name, job] : jobs_) {
      if (job.footprints.empty()) continue;
      shard.set_reserved_bytes(shard.reserved_bytes() + job.footprints[index].host);
      shard.set_gpu_reserved_bytes(shard.gpu_reserved_bytes() + job.footprints[index].gpu);
    }
  }
  for (const auto& [name, job] : jobs_) *status.add_jobs() = job.Describe();
  return status;
}

absl::StatusOr<v1::SnapshotList> Coordinator::ListSnapshots(const std::string& job) const {
  const auto found = jobs_.find(job);
  if (found == jobs_.end()) return NotFound("there is no job ", Quoted(job));
  return found->second.snapshots;
}

absl::StatusOr<Job*> Coordinator::JobForCall(const std::string& name) {
  if (phase_ == Phase::kWaiting) {
    return Unavailable("the cluster is waiting for ", cluster_.MissingShards());
  }
  if (phase_ == Phase::kStopping) return Unavailable("the cluster is stopping");
  RETURN_IF_ERROR(ValidateName("job", name));
  return &JobNamed(name);
}

template <typename Result, typename Start>
void Coordinator::Call(const std::string& job, const char* phase, Callback<Result> done,
                       Start start) {
  const absl::StatusOr<Job*> found = JobForCall(job);
  if (!found.ok()) return done(found.status());
  const auto result = std::make_shared<Result>();
  (*found)->Enqueue(phase, start(**found, *result),
                    [result, done = std::move(done)](const absl::Status& status) {
                      done(status.ok() ? absl::StatusOr<Result>(*result) : status);
                    });
}

void Coordinator::DeleteJob(const v1::JobRequest& request, const Callback<v1::Done>& done) {
  Call(request.job(), "deleting", done, [](Job& job, v1::Done&) { return server::DeleteJob(job); });
}

void Coordinator::CreateSnapshot(const v1::CreateSnapshotRequest& request,
                                 const Callback<v1::SnapshotInfo>& done) {
  const auto start = [&](Job& job, v1::SnapshotInfo& info) {
    return server::CreateSnapshot(job, request.name(), /*automatic=*/false, info);
  };
  if (!request.background()) return Call(request.job(), "snapshotting", done, start);

  const absl::StatusOr<Job*> found = JobForCall(request.job());
  absl::Status status = found.ok() ? (*found)->CheckUsable() : found.status();
  if (!status.ok()) return done(status);
  Job& job = **found;
  v1::SnapshotInfo cut;
  cut.set_step(job.state.step());
  cut.set_name(request.name().empty() ? DefaultSnapshotName(job) : request.name());
  status = CheckSnapshotName(job, cut.name());
  if (!status.ok()) return done(status);
  Call<v1::SnapshotInfo>(
      job.name, "snapshotting",
      [&job](const absl::StatusOr<v1::SnapshotInfo>& saved) {
        if (saved.ok()) return;
        job.snapshot_error = std::string(saved.status().message());
        job.Log(Severity::kError, job.snapshot_error);
      },
      start);
  done(cut);
}

void Coordinator::VerifySnapshot(const v1::SnapshotRequest& request,
                                 const Callback<v1::SnapshotInfo>& done) {
  Call(request.job(), "verifying", done, [&](Job& job, v1::SnapshotInfo& info) {
    return server::VerifySnapshot(job, request.name(), info);
  });
}

void Coordinator::RestoreSnapshot(const v1::SnapshotRequest& request,
                                  const Callback<v1::SnapshotInfo>& done) {
  Call(request.job(), "restoring", done, [&](Job& job, v1::SnapshotInfo& info) {
    return server::RestoreSnapshot(job, request.name(), request.weights_only(), info);
  });
}

void Coordinator::DeleteSnapshot(const v1::SnapshotRequest& request,
                                 const Callback<v1::Done>& done) {
  Call(request.job(), "deleting", done,
       [&](Job& job, v1::Done&) { return server::DeleteSnapshot(job, request.name()); });
}

}  // namespace paramd::server
