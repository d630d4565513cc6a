// Routes trainers' messages and one-shot calls to their jobs. membership.cc has the shards' side.
#include "server/coordinator/coordinator.h"

#include <algorithm>

#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/access.h"
#include "server/coordinator/forking.h"
#include "server/coordinator/job_status.h"
#include "server/coordinator/loading.h"
#include "server/coordinator/meetings.h"
#include "server/coordinator/saving.h"
#include "server/coordinator/slots.h"
#include "server/coordinator/snapshots.h"
#include "server/coordinator/standbys.h"

namespace paramd::server {
namespace {

void RunJob(Job& job) {
  // An operation in one queue may be waiting for what another queue has just done.
  for (bool again = true; again;) {
    again = job.operations.Run(job.cluster.now());
    const bool was_settled = !job.save || job.save->outcome;
    TendSnapshots(job);
    for (OperationQueue* queue : {&job.archive, &job.checks, &job.amends})
      again |= queue->Run(job.cluster.now());
    again |= !was_settled && job.save && job.save->outcome;
    if (again) continue;
    HandOutSlots(job);
    again = TendMeetings(job) || TendStandbys(job);
  }
}

}  // namespace

Coordinator::Coordinator(Effects& effects, const Settings& settings,
                         const CatalogContents& contents, std::uint64_t seed)
    : cluster_(effects, settings, seed), knows_size_(contents.size.shards() != 0) {
  if (contents.size.shards_flag() == settings.shards) {
    cluster_.size = contents.size.shards();
  } else if (contents.size.shards() != 0) {
    SetSize(settings.shards);
  }
  cluster_.epoch.set_number(contents.epoch);
  for (const v1::CatalogEntry& entry : contents.jobs) {
    Job& job = JobNamed(entry.job());
    job.presence = Job::Presence::kOffline;
    job.snapshots = entry.snapshots();
    job.state.set_step(entry.step());
    job.AdoptPolicy(entry.policy());
  }
}

void Coordinator::Run() {
  Phase before{};
  do {
    before = phase_;
    RunWokenJobs();
    for (const std::string& name : cluster_.wanting_room) cluster_.Wake(name);
    RunWokenJobs();
    RunMembership();
    if (phase_ != before) WakeAll();
  } while (phase_ != before);
}

void Coordinator::RunWokenJobs() {
  while (const std::optional<std::string> name = cluster_.TakeWoken()) {
    const auto entry = jobs_.find(*name);
    if (entry == jobs_.end()) continue;
    Job& job = entry->second;
    if (phase_ == Phase::kServing || phase_ == Phase::kStopping) RunJob(job);
    if (!job.trainers.empty()) job.used_at = cluster_.uptime();
    job.tally.Enter(PhaseOfTime(job), cluster_.uptime());
    const bool has_slots = job.attempt.next_slot > 0 || !job.slot_queue.empty();
    job.tally.SetTraining(has_slots || !job.claims.empty(), cluster_.uptime());
    if (job.presence == Job::Presence::kAbsent && job.idle()) jobs_.erase(entry);
  }
}

void Coordinator::WakeAll() {
  for (const auto& [name, job] : jobs_) cluster_.Wake(name);
}

bool Coordinator::restored() const { return phase_ == Phase::kServing && reviving_jobs_ == 0; }

void Coordinator::OnTick() {
  for (auto& [name, job] : jobs_) DismissStalledTrainers(job);
  WakeAll();
}

Job& Coordinator::JobNamed(const std::string& name) {
  const auto [entry, is_new] = jobs_.try_emplace(name, cluster_, name);
  Job& job = entry->second;
  if (is_new && phase_ == Phase::kStopping) job.operations.Enqueue({"stopping", Park(job)});
  cluster_.Wake(name);
  return job;
}

Job* Coordinator::JobOf(PeerId peer) {
  const auto session = sessions_.find(peer);
  if (session == sessions_.end()) return nullptr;
  cluster_.Wake(session->second);
  const auto job = jobs_.find(session->second);
  return job != jobs_.end() && job->second.trainers.contains(peer) ? &job->second : nullptr;
}

absl::Status Coordinator::CheckRoomFor(const std::string& job) const {
  if (jobs_.size() < kMaxJobs || jobs_.contains(job)) return absl::OkStatus();
  return ResourceExhausted("a cluster holds at most ", kMaxJobs, " jobs; delete one");
}

absl::Status Coordinator::OpenSession(PeerId peer, const v1::TrainerMessage& message) {
  if (!message.has_attach()) return FailedPrecondition("the first request must be an Attach");
  const v1::TrainerMessage::Attach& attach = message.attach();
  RETURN_IF_ERROR(ValidateAttach(attach));
  RETURN_IF_ERROR(CheckRoomFor(attach.job()));
  Job& job = JobNamed(attach.job());
  RETURN_IF_ERROR(job.CheckQueueRoom());
  sessions_[peer] = attach.job();
  LoadOnUse(job);
  Attach(job, {peer, message.id()}, attach);
  return absl::OkStatus();
}

void Coordinator::OnTrainerMessage(PeerId peer, const v1::TrainerMessage& message) {
  if (Job* job = JobOf(peer)) {
    HandleTrainerMessage(*job, peer, message);
  } else if (!sessions_.contains(peer)) {  // A known session that has no job was dismissed.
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
  status.set_restored(restored());
  status.set_nodes(cluster_.CountNodes());
  const std::uint32_t highest = cluster_.members.empty() ? 0 : cluster_.members.rbegin()->first;
  for (std::uint32_t index = 0; index < std::max(cluster_.size, highest + 1); ++index) {
    const auto member = cluster_.members.find(index);
    const bool up = member != cluster_.members.end();
    if (!up && index >= cluster_.size) continue;
    v1::ShardStatus& shard = *status.add_shards();
    shard.set_index(index);
    shard.set_up(up);
    shard.set_spare(index >= cluster_.size);
    if (up) {
      const v1::ShardMessage::Hello& hello = member->second.hello;
      shard.set_address(hello.address());
      shard.set_limit_bytes(hello.limit_bytes());
      shard.set_device(hello.device());
      shard.set_gpu_limit_bytes(hello.gpu_limit_bytes());
      shard.set_node(hello.node());
    }
    shard.set_standby_bytes(StandbyBytes(cluster_, index));
    shard.set_reserved_bytes(shard.standby_bytes());
    for (const auto& [name, job] : jobs_) {
      if (index >= job.footprints.size()) continue;
      shard.set_reserved_bytes(shard.reserved_bytes() + job.footprints[index].host);
      shard.set_gpu_reserved_bytes(shard.gpu_reserved_bytes() + job.footprints[index].gpu);
    }
  }
  for (const auto& [name, job] : jobs_) *status.add_jobs() = Describe(job);
  return status;
}

absl::StatusOr<v1::SnapshotList> Coordinator::ListSnapshots(const std::string& job) const {
  const auto found = jobs_.find(job);
  if (found == jobs_.end()) return NotFound("there is no job ", Quoted(job));
  return found->second.snapshots;
}

absl::StatusOr<Job*> Coordinator::JobForCall(const std::string& name) {
  if (phase_ == Phase::kWaiting) {
    return Unavailable("the cluster is waiting for ",
                       NameShards(cluster_.MissingShards(cluster_.size)));
  }
  if (phase_ == Phase::kStopping) return Unavailable("the cluster is stopping");
  RETURN_IF_ERROR(ValidateName("job", name));
  Job& job = JobNamed(name);
  RETURN_IF_ERROR(job.CheckQueueRoom());
  return &job;
}

template <typename Result, typename Start>
void Coordinator::Call(const std::string& job, OperationQueue Job::* queue, const char* phase,
                       Callback<Result> done, Start start) {
  const absl::StatusOr<Job*> found = JobForCall(job);
  if (!found.ok()) return done(found.status());
  // Every call first passes through `operations`, so that it waits for a load or a restore that was
  // queued before it.
  const auto result = std::make_shared<Result>();
  const OperationQueue::Done answer = [result, done = std::move(done)](const absl::Status& status) {
    done(status.ok() ? absl::StatusOr<Result>(*result) : status);
  };
  Job& target = **found;
  if (queue == &Job::operations) {
    return target.operations.Enqueue({phase, start(target, *result), answer});
  }
  auto pass_on = [=, &target, start = std::move(start)](const absl::Status& status) {
    if (!status.ok()) return answer(status);
    (target.*queue).Enqueue({phase, start(target, *result), answer});
  };
  target.operations.Enqueue({phase, Nothing(), std::move(pass_on)});
}

void Coordinator::DeleteJob(const v1::JobRequest& request, const Callback<v1::Done>& done) {
  Call(request.job(), &Job::operations, "deleting", done,
       [](Job& job, v1::Done&) { return server::DeleteJob(job); });
}

// The request passes from the source's queues to the fork's, so that neither job waits for the
// other.
void Coordinator::ForkJob(const v1::ForkRequest& request, const Callback<v1::SnapshotInfo>& done) {
  if (const absl::Status valid = ValidateName("job", request.fork()); !valid.ok()) {
    return done(valid);
  }
  const absl::StatusOr<Job*> source = JobForCall(request.job());
  if (!source.ok()) return done(source.status());
  LendSnapshot(**source, request.snapshot(), [=, this](const absl::StatusOr<Loan>& loan) {
    if (!loan.ok()) return done(loan.status());
    if (const absl::Status room = CheckRoomFor(request.fork()); !room.ok()) return done(room);
    Call(request.fork(), &Job::operations, "creating", done,
         [&](Job& fork, v1::SnapshotInfo& head) { return CreateFork(fork, *loan, head); });
  });
}

void Coordinator::CreateSnapshot(const v1::CreateSnapshotRequest& request,
                                 const Callback<v1::SnapshotInfo>& done) {
  const absl::StatusOr<Job*> job = JobForCall(request.job());
  if (!job.ok()) return done(job.status());
  LoadOnUse(**job);
  RequestSnapshot(**job, request, done);
}

void Coordinator::VerifySnapshot(const v1::SnapshotRequest& request,
                                 const Callback<v1::SnapshotInfo>& done) {
  Call(request.job(), &Job::checks, "verifying", done, [request](Job& job, v1::SnapshotInfo& info) {
    return server::VerifySnapshot(job, request.name(), info);
  });
}

void Coordinator::RestoreSnapshot(const v1::SnapshotRequest& request,
                                  const Callback<v1::SnapshotInfo>& done) {
  Call(request.job(), &Job::operations, "restoring", done,
       [request](Job& job, v1::SnapshotInfo& info) {
         if (request.weights_only()) LoadOnUse(job);
         return server::RestoreSnapshot(job, request.name(), request.weights_only(), info);
       });
}

void Coordinator::DeleteSnapshot(const v1::SnapshotRequest& request,
                                 const Callback<v1::Done>& done) {
  Call(request.job(), &Job::archive, "deleting", done,
       [request](Job& job, v1::Done&) { return server::DeleteSnapshot(job, request.name()); });
}

}  // namespace paramd::server
