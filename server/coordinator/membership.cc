// Shards joining and leaving, and the epochs that follow from it.
#include <algorithm>

#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/coordinator.h"
#include "server/coordinator/snapshots.h"

namespace paramd::server {
namespace {

using StoredJobs = absl::StatusOr<std::vector<snapshot::StoredJob>>;

void Ignore(const absl::Status& /*status*/) {}

StoredJobs ScanAndSweep(const snapshot::Store& store) {
  StoredJobs jobs = store.Scan();
  if (!jobs.ok()) return jobs;
  // Files of snapshots that the last epoch left unfinished. They harm nothing if they stay.
  for (const snapshot::StoredJob& job : *jobs) store.Sweep(job.name).IgnoreError();
  return jobs;
}

v1::SnapshotList IndexOf(snapshot::StoredJob stored) {
  std::ranges::stable_sort(stored.snapshots, {}, &v1::SnapshotInfo::created_unix_ms);
  v1::SnapshotList list;
  list.mutable_snapshots()->Add(stored.snapshots.begin(), stored.snapshots.end());
  // A crash can come between a job's first manifest and its first head.
  const bool never_set = stored.head.empty() && stored.head_status.ok();
  list.set_head(never_set ? stored.snapshots.back().name() : stored.head);
  return list;
}

}  // namespace

absl::Status Coordinator::OnShardHello(const v1::ShardMessage::Hello& hello) {
  if (hello.index() >= cluster_.size()) {
    return InvalidArgument("--shard-index is ", hello.index(),
                           ", but the coordinator was started with --shards ", cluster_.size());
  }
  std::optional<Cluster::Member>& member = cluster_.members[hello.index()];
  if (member) {
    return AlreadyExists("shard ", hello.index(), " is already served by ",
                         member->hello.address());
  }
  member = {hello};
  cluster_.effects().Log(Severity::kInfo,
                         absl::StrCat("shard ", hello.index(), " joined from ", hello.address()));
  return absl::OkStatus();
}

void Coordinator::OnShardMessage(std::uint32_t shard, const v1::ShardMessage& message) {
  std::optional<Cluster::Member>& member = cluster_.members[shard];
  if (message.has_answer()) cluster_.OnAnswer(shard, message.answer());
  if (message.has_leaving() && member) member->leaving = true;
}

void Coordinator::OnShardGone(std::uint32_t shard) {
  cluster_.members[shard].reset();
  if (phase_ == Phase::kWaiting) return;
  const std::string reason = absl::StrCat("shard ", shard, " was lost");
  cluster_.effects().Log(Severity::kError, reason);
  EndEpoch(reason);
  DismissLeavers(Unavailable(reason, " before the jobs were saved"));
}

void Coordinator::RunMembership() {
  const bool someone_leaves = std::ranges::any_of(
      cluster_.members, [](const auto& member) { return member && member->leaving; });
  if (someone_leaves && phase_ == Phase::kServing) {
    phase_ = Phase::kStopping;
    for (auto& [name, job] : jobs_) job.Enqueue("stopping", Park(job), Ignore);
  } else if (phase_ == Phase::kStopping) {
    absl::Status saved;
    for (const auto& [name, job] : jobs_) {
      if (!job.parked) return;
      saved.Update(*job.parked);
    }
    EndEpoch("a shard was stopped");
    DismissLeavers(saved);
  } else if (someone_leaves) {  // No job is loaded, so there is nothing to save.
    if (phase_ == Phase::kStarting) EndEpoch("a shard was stopped");
    DismissLeavers(absl::OkStatus());
  } else if (phase_ == Phase::kWaiting && cluster_.MissingShards().empty()) {
    phase_ = Phase::kStarting;
    starting_ = StartEpoch();
  } else if (phase_ == Phase::kStarting && starting_ && starting_->Poll()) {
    const absl::Status started = starting_->result();
    starting_.reset();
    if (started.ok()) {
      phase_ = Phase::kServing;
    } else {  // The cluster cannot run without its disks, so every daemon ends with the reason.
      EndEpoch(std::string(started.message()));
      for (auto& member : cluster_.members) {
        if (member) member->leaving = true;
      }
      DismissLeavers(started);
    }
  }
}

void Coordinator::DismissLeavers(const absl::Status& saved) {
  v1::Command command;
  command.mutable_dismiss();
  if (!saved.ok()) *command.mutable_dismiss()->mutable_error() = ToProto(saved);
  // Backwards, so that the coordinator's own daemon is the last to hear.
  for (std::uint32_t shard = cluster_.size(); shard-- > 0;) {
    std::optional<Cluster::Member>& member = cluster_.members[shard];
    if (member && member->leaving && !std::exchange(member->dismissed, true)) {
      cluster_.effects().SendToShard(shard, command);
    }
  }
}

Task Coordinator::StartEpoch() {
  std::uint64_t highest = cluster_.epoch.number();
  for (const auto& member : cluster_.members) {
    if (member) highest = std::max(highest, member->hello.epoch());
  }
  cluster_.epoch.set_number(highest + 1);
  cluster_.epoch.set_id(cluster_.Random());
  cluster_.effects().RecordEpoch(cluster_.epoch.number());
  v1::Command command;
  *command.mutable_stamp()->mutable_epoch() = cluster_.epoch;
  command.mutable_begin_epoch();
  CO_RETURN_IF_ERROR(co_await cluster_.Ask(command));

  // The directory, not the catalog, says what can be restored.
  StoredJobs stored;
  Task scan = cluster_.OnDisk<StoredJobs>(ScanAndSweep, stored);
  CO_RETURN_IF_ERROR(co_await scan);
  for (auto& [name, job] : jobs_) job.snapshots.Clear();
  for (const snapshot::StoredJob& found : *stored) {
    if (found.snapshots.empty()) continue;
    Job& job = JobNamed(found.name);
    job.presence = Job::Presence::kOffline;
    job.snapshots = IndexOf(found);
    job.offline_reason = std::string(found.head_status.message());
    if (found.head_status.ok()) job.EnqueueFirst("loading", Revive(job), Ignore);
  }
  for (auto& [name, job] : jobs_) {
    if (job.presence == Job::Presence::kAbsent || !job.snapshots.snapshots().empty()) continue;
    job.Log(Severity::kError,
            absl::StrCat("lost at step ", job.state.step(), ", since it has no snapshot"));
    job.Forget();
  }
  cluster_.effects().Log(Severity::kInfo, absl::StrCat("epoch ", cluster_.epoch.number(), " has ",
                                                       cluster_.size(), " shards"));
  co_return absl::OkStatus();
}

void Coordinator::EndEpoch(const std::string& reason) {
  phase_ = Phase::kWaiting;
  starting_.reset();
  for (auto& [name, job] : jobs_) {
    job.GoOffline(Unavailable(
        reason, "; job ", Quoted(name),
        job.snapshots.head().empty()
            ? " has no snapshot to return to"
            : absl::StrCat(" returns to snapshot ", Quoted(job.snapshots.head()),
                           " when all shards are back; then attach again with resume=True")));
  }
}

}  // namespace paramd::server
