// Shards joining and leaving, and the epochs that follow from it.
#include <algorithm>

#include "core/limits.h"
#include "core/protocol.h"
#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/access.h"
#include "server/coordinator/coordinator.h"
#include "server/coordinator/pause.h"
#include "server/coordinator/saving.h"
#include "server/coordinator/snapshots.h"

namespace paramd::server {
namespace {

using StoredJobs = absl::StatusOr<std::vector<snapshot::StoredJob>>;

v1::Command Dismissal(const absl::Status& saved) {
  v1::Command command;
  command.mutable_dismiss();
  if (!saved.ok()) *command.mutable_dismiss()->mutable_error() = ToProto(saved);
  return command;
}

StoredJobs ScanAndSweep(const snapshot::Store& store) {
  StoredJobs jobs = store.Scan();
  if (!jobs.ok()) return jobs;
  // Files of snapshots that the last epoch left unfinished. They harm nothing if they stay.
  for (const snapshot::StoredJob& job : *jobs) store.Sweep(job.name).IgnoreError();
  return jobs;
}

v1::SnapshotList IndexOf(const snapshot::StoredJob& stored) {
  v1::SnapshotList list;
  list.mutable_snapshots()->Add(stored.snapshots.begin(), stored.snapshots.end());
  // A crash can come between a job's first manifest and its first head.
  const bool never_set = stored.head.empty() && stored.head_status.ok();
  list.set_head(never_set ? stored.snapshots.back().name() : stored.head);
  return list;
}

}  // namespace

absl::Status Coordinator::OnShardHello(const v1::ShardMessage::Hello& hello) {
  RETURN_IF_ERROR(CheckProtocol(hello.protocol(), "shard"));
  if (hello.index() >= kMaxShards) {
    return InvalidArgument("--shard-index is ", hello.index(), ", but must be below ", kMaxShards);
  }
  const auto [member, is_new] = cluster_.members.try_emplace(hello.index(), Cluster::Member{hello});
  if (!is_new) {
    return AlreadyExists("shard ", hello.index(), " is already served by ",
                         member->second.hello.address());
  }
  cluster_.effects().Log(
      {Severity::kInfo, absl::StrCat("shard ", hello.index(), " joined from ", hello.address(),
                                     hello.index() < cluster_.size ? "" : ", as a spare")});
  return absl::OkStatus();
}

void Coordinator::OnShardMessage(std::uint32_t shard, const v1::ShardMessage& message) {
  if (message.has_leaving()) {
    cluster_.members.at(shard).leaving = true;
    return;
  }
  const auto round = cluster_.rounds.find(message.has_answer() ? message.answer().command_id()
                                                               : message.progress().command_id());
  if (round == cluster_.rounds.end()) return;
  if (message.has_answer()) return round->second->OnAnswer(shard, message.answer());
  round->second->OnProgress(shard, message.progress());
}

void Coordinator::OnShardGone(std::uint32_t shard) {
  cluster_.members.erase(shard);
  if (phase_ == Phase::kWaiting || shard >= cluster_.size) return;
  const std::string reason = absl::StrCat("shard ", shard, " was lost");
  cluster_.effects().Log({Severity::kError, reason});
  EndEpoch(reason);
  AnswerResize(Unavailable(reason));
  DismissLeavers(Unavailable(reason, " before the jobs were saved"));
}

void Coordinator::RunMembership() {
  bool someone_leaves = false;
  for (auto& [index, member] : cluster_.members) {
    if (!member.leaving) continue;
    if (index < cluster_.size) {
      someone_leaves = true;
    } else if (!std::exchange(member.dismissed, true)) {  // A spare holds nothing.
      cluster_.effects().SendToShard(index, Dismissal(absl::OkStatus()));
    }
  }
  const bool size_changes = resizing_ && resizing_->shards != cluster_.size;
  if (phase_ == Phase::kServing && (someone_leaves || size_changes)) {
    phase_ = Phase::kStopping;
    for (auto& [name, job] : jobs_) {
      DismissReadOnlySessions(job);
      ParkBetweenSteps(job);
    }
  } else if (phase_ == Phase::kServing) {
    AnswerResizeIfLoaded();
  } else if (phase_ == Phase::kStopping) {
    FinishStopping(someone_leaves);
  } else if (someone_leaves) {  // No job is loaded, so there is nothing to save.
    if (phase_ == Phase::kStarting) EndEpoch("a shard was stopped");
    AnswerResize(Unavailable("a shard was stopped"));
    DismissLeavers(absl::OkStatus());
  } else if (phase_ == Phase::kStarting) {
    FinishStarting();
  } else if (const auto missing = cluster_.MissingShards(cluster_.size); missing.empty()) {
    phase_ = Phase::kStarting;
    starting_ = StartEpoch();
  } else {
    AnswerResize(Unavailable("the cluster is waiting for ", NameShards(missing)));
  }
}

void Coordinator::FinishStarting() {
  if (!starting_ || !starting_->Poll()) return;
  const absl::Status started = starting_->result();
  starting_.reset();
  if (started.ok()) {
    phase_ = Phase::kServing;
    return;
  }
  // The cluster cannot run without its disks, so every daemon ends with the reason.
  EndEpoch(std::string(started.message()));
  AnswerResize(started);
  for (auto& [index, member] : cluster_.members) member.leaving = true;
  DismissLeavers(started);
}

void Coordinator::FinishStopping(bool someone_leaves) {
  absl::Status saved;
  for (const auto& [name, job] : jobs_) {
    if (!job.parked) return;
    saved.Update(*job.parked);
  }
  if (someone_leaves) {
    EndEpoch("a shard was stopped");
    AnswerResize(Unavailable("a shard was stopped"));
    DismissLeavers(saved);
    return;
  }
  if (!resizing_) return;
  const std::uint32_t shards = resizing_->shards;
  saved.Update(CheckResize(shards));  // Jobs and spares may have come and gone meanwhile.
  if (saved.ok()) {
    EndEpoch(absl::StrCat("the cluster was resized to ", shards));
    SetSize(shards);
    return;
  }
  for (auto& [name, job] : jobs_) job.parked.reset();
  phase_ = Phase::kServing;
  AnswerResize(Annotate(saved, "the cluster goes on at its old size"));
}

void Coordinator::DismissLeavers(const absl::Status& saved) {
  // Backwards, so that the coordinator's own daemon is the last to hear.
  for (auto entry = cluster_.members.rbegin(); entry != cluster_.members.rend(); ++entry) {
    auto& [index, member] = *entry;
    if (member.leaving && !std::exchange(member.dismissed, true)) {
      cluster_.effects().SendToShard(index, Dismissal(saved));
    }
  }
}

Task Coordinator::StartEpoch() {
  std::uint64_t highest = cluster_.epoch.number();
  for (const auto& entry : cluster_.members)
    highest = std::max(highest, entry.second.hello.epoch());
  cluster_.epoch.set_number(highest + 1);
  cluster_.epoch.set_id(cluster_.Random());
  cluster_.effects().RecordEpoch(cluster_.epoch.number());
  v1::Command command;
  *command.mutable_stamp()->mutable_epoch() = cluster_.epoch;
  command.mutable_begin_epoch();
  // Those that a resize has made spares drop their jobs too.
  for (const auto& entry : cluster_.members) {
    if (entry.first >= cluster_.size) cluster_.effects().SendToShard(entry.first, command);
  }
  Task begin = cluster_.Ask("", command);
  CO_RETURN_IF_ERROR(co_await begin);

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
    if (!found.head_status.ok()) continue;
    job.reviving = true;
    job.operations.EnqueueFirst(
        {"loading", Revive(job), [&job](const absl::Status&) { job.reviving = false; }});
  }
  for (auto& [name, job] : jobs_) {
    if (job.presence == Job::Presence::kAbsent || !job.snapshots.snapshots().empty()) continue;
    job.Log(Severity::kError,
            absl::StrCat("lost at step ", job.state.step(), ", since it has no snapshot"));
    job.Forget();
  }
  cluster_.effects().Log(
      {Severity::kInfo, absl::StrCat("epoch ", cluster_.epoch.number(), " has ", cluster_.size,
                                     cluster_.size == 1 ? " shard" : " shards")});
  co_return absl::OkStatus();
}

void Coordinator::EndEpoch(const std::string& reason) {
  phase_ = Phase::kWaiting;
  starting_.reset();
  for (auto& [name, job] : jobs_) job.GoOffline(Unavailable(reason));
}

}  // namespace paramd::server
