// Shards joining and leaving, and the cluster epochs that this begins and ends.
#include <algorithm>
#include <set>

#include "core/limits.h"
#include "core/protocol.h"
#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/access.h"
#include "server/coordinator/coordinator.h"
#include "server/coordinator/loading.h"
#include "server/coordinator/pause.h"
#include "server/coordinator/saving.h"
#include "server/coordinator/snapshots.h"
#include "server/coordinator/survival.h"

namespace paramd::server {
namespace {

constexpr Seconds kFirstStopPause(1);
constexpr Seconds kLongestStopPause(15);

// What a new cluster epoch finds in the snapshot directory.
struct Survey {
  std::string owner_file;
  std::vector<snapshot::StoredJob> jobs;
};

v1::Command Dismissal(const absl::Status& saved) {
  v1::Command command;
  command.mutable_dismiss();
  if (!saved.ok()) *command.mutable_dismiss()->mutable_error() = ToProto(saved);
  return command;
}

absl::StatusOr<Survey> ScanAndSweep(const snapshot::Store& store) {
  Survey survey{.owner_file = store.owner_file()};
  ASSIGN_OR_RETURN(survey.jobs, store.Scan());
  for (const snapshot::StoredJob& job : survey.jobs) {
    if (IsOutage(job.head_status)) return job.head_status;
  }
  // Removes the files of snapshots that the last epoch left unfinished. They are harmless if they
  // stay.
  for (const snapshot::StoredJob& job : survey.jobs) store.Sweep(job.name).IgnoreError();
  return survey;
}

// Takes the policy from the newest snapshot if the catalog does not know that snapshot. Otherwise
// the catalog's policy is the more recent.
void AdoptStoredPolicy(Job& job, const snapshot::StoredJob& stored) {
  if (stored.snapshots.empty()) return;
  const v1::SnapshotInfo* known = FindSnapshot(job, stored.snapshots.back().name());
  if (known != nullptr && known->created_unix_ms() == stored.snapshots.back().created_unix_ms()) {
    return;
  }
  v1::JobPolicy policy = stored.policy.value_or(v1::JobPolicy());
  // Where no policy is stored, the number of automatic snapshots shows how many were wanted.
  const auto kept = std::ranges::count(stored.snapshots, true, &v1::SnapshotInfo::automatic);
  if (!stored.policy && kept > job.policy.keep_snapshots) {
    policy.set_keep_snapshots(static_cast<std::uint32_t>(kept));
  }
  job.AdoptPolicy(policy);
}

// The number of shards that the copies of the latest epoch were made for, or 0 if there are none.
std::uint32_t LatestShardCount(const std::vector<Held>& held) {
  const auto latest = std::ranges::max_element(
      held, {}, [](const Held& each) { return each.holding.stamp().epoch().number(); });
  return latest == held.end() ? 0 : latest->holding.shard_count();
}

// Loading could take the memory in which a lost shard of another job is about to be filled.
Task ReviveAfterReinstatements(Job& job) {
  co_await Until([&] {
    return std::ranges::none_of(job.cluster.jobs, [](const auto& entry) {
      return entry.second->suspended && entry.second->reviving;
    });
  });
  co_return co_await Revive(job);
}

}  // namespace

bool Coordinator::Displaces(const v1::ShardMessage::Hello& hello) {
  const auto found = cluster_.members.find(hello.index());
  if (found == cluster_.members.end()) return false;
  const Cluster::Member& holder = found->second;
  // A daemon may know that its stream has broken long before a keepalive tells the coordinator.
  if (hello.process_id() != 0 && hello.process_id() == holder.hello.process_id()) return true;
  cluster_.Challenge(hello.index());
  return cluster_.IsSilent(holder) && AllJobsSurviveANode(cluster_);
}

absl::Status Coordinator::OnShardHello(const v1::ShardMessage::Hello& hello) {
  RETURN_IF_ERROR(CheckProtocol(hello.protocol(), "shard"));
  if (hello.protocol() < kProtocol) {
    return InvalidArgument("this shard is of an older release than shard 0; upgrade it");
  }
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
  Cluster::Member& member = cluster_.members.at(shard);
  member.challenged_at.reset();
  if (message.has_leaving()) {
    member.leaving = true;
    return;
  }
  const auto round = cluster_.rounds.lower_bound(
      message.has_answer() ? message.answer().command_id() : message.progress().command_id());
  if (round == cluster_.rounds.end()) return;
  cluster_.Wake(round->second->job());
  if (message.has_answer()) return round->second->OnAnswer(shard, message.answer());
  round->second->OnProgress(shard, message.progress());
}

void Coordinator::OnShardGone(std::uint32_t shard) {
  const auto member = cluster_.members.extract(shard);
  if (phase_ == Phase::kWaiting || !member || !member.mapped().enlisted) return;
  const std::string reason = absl::StrCat("shard ", shard, " was lost");
  cluster_.effects().Log({Severity::kError, reason});
  EndEpoch(reason, /*suspend=*/true);
  if (resizing_ && member.mapped().given_up && shard >= resizing_->shards) {
    SetSize(resizing_->shards);
  } else {
    AnswerResize(Unavailable(reason));
  }
  DismissLeavers(Unavailable(reason, " before the jobs were saved"));
}

bool Coordinator::HasSuspendedJobs() const {
  return std::ranges::any_of(jobs_, [](const auto& entry) { return entry.second.suspended; });
}

bool Coordinator::SomeMemberHoldsCopies() const {
  return std::ranges::any_of(cluster_.members,
                             [](const auto& entry) { return entry.second.hello.holds_copies(); });
}

// The other daemons belong to the new coordinator, so only this one ends.
void Coordinator::StepDown() {
  const absl::Status reason =
      Unavailable("another coordinator has taken over the snapshot directory");
  if (phase_ != Phase::kWaiting) EndEpoch(std::string(reason.message()));
  AnswerResize(reason);
  const auto own = cluster_.members.find(0);
  if (own != cluster_.members.end() && !std::exchange(own->second.dismissed, true)) {
    cluster_.effects().SendToShard(0, Dismissal(reason));
  }
}

void Coordinator::RunMembership() {
  // On one node no successor can have this one's copies, so it serves on for their export.
  const bool has_jobs_loaded = phase_ == Phase::kServing || phase_ == Phase::kStopping;
  if (cluster_.displaced && (!has_jobs_loaded || cluster_.CountNodes() > 1)) return StepDown();
  bool someone_leaves = false;
  for (auto& [index, member] : cluster_.members) {
    if (!member.leaving) continue;
    if (index < cluster_.size) {
      someone_leaves = true;
    } else if (!std::exchange(member.dismissed, true)) {  // No loaded job needs a spare.
      cluster_.effects().SendToShard(index, Dismissal(absl::OkStatus()));
    }
  }
  const bool size_changes = resizing_ && resizing_->shards != cluster_.size;
  const bool stop_is_due = someone_leaves && cluster_.uptime() >= stop_again_at_;
  const auto has_jobs_in_memory = [&] { return HasSuspendedJobs() || SomeMemberHoldsCopies(); };
  if (phase_ == Phase::kServing && (stop_is_due || size_changes)) {
    phase_ = Phase::kStopping;
    for (auto& [name, job] : jobs_) {
      DismissReadOnlySessions(job);
      ParkBetweenSteps(job);
    }
  } else if (phase_ == Phase::kServing) {
    EmptySpares();
    AnswerResizeIfLoaded();
  } else if (phase_ == Phase::kStopping) {
    GiveUpSilentShards();
    FinishStopping(someone_leaves);
  } else if (phase_ == Phase::kStarting && (!someone_leaves || has_jobs_in_memory())) {
    // A stop waits for this, since suspended jobs must be reinstated before they can be saved.
    FinishStarting();
  } else if (someone_leaves) {  // No job is loaded, so none can be saved.
    if (phase_ == Phase::kStarting) EndEpoch("a shard was stopped");
    AnswerResize(Unavailable("a shard was stopped"));
    DismissLeavers(
        has_jobs_in_memory()
            ? Unavailable("jobs cannot be saved while a shard is away, and return to their "
                          "head snapshots unless this daemon is back in a few minutes")
            : absl::OkStatus());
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
  // The storage has been tried for a while already, so the next epoch need not pause.
  if (IsOutage(started))
    cluster_.effects().Log({Severity::kError, absl::StrCat(started.message(), "; trying again")});
  if (absl::IsAborted(started) || IsOutage(started))
    return EndEpoch(std::string(started.message()), /*suspend=*/true);
  if (cluster_.displaced) return StepDown();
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
  // A cluster whose snapshot directory was taken over can never save, so it does not try again.
  if (someone_leaves && !saved.ok() && !cluster_.displaced) return PostponeStopping(saved);
  if (someone_leaves) {
    DropSavedJobs();
    EndEpoch("a shard was stopped");
    AnswerResize(Unavailable("a shard was stopped"));
    DismissLeavers(saved);
    return;
  }
  if (!resizing_) return;
  const std::uint32_t shards = resizing_->shards;
  saved.Update(CheckResize(shards));  // Jobs and spares may have come and gone meanwhile.
  if (saved.ok()) {
    DropSavedJobs();
    EndEpoch(absl::StrCat("the cluster was resized to ", shards));
    SetSize(shards);
    return;
  }
  for (auto& [name, job] : jobs_) job.parked.reset();
  phase_ = Phase::kServing;
  AnswerResize(Annotate(saved, "the cluster goes on at its old size"));
}

// Serving meanwhile lets an operator delete snapshots to make room, or export the weights.
void Coordinator::PostponeStopping(const absl::Status& cause) {
  for (auto& [name, job] : jobs_) job.parked.reset();
  phase_ = Phase::kServing;
  stop_pause_ = std::clamp(2 * stop_pause_, kFirstStopPause, kLongestStopPause);
  stop_again_at_ = cluster_.uptime() + stop_pause_;
  AnswerResize(Annotate(cause, "the cluster goes on at its old size"));
  cluster_.effects().Log(
      {Severity::kError,
       absl::StrCat("not stopping yet, since ", cause.message(), "; trying again in ",
                    stop_pause_.count(), " s. A second signal exits without the unsaved steps")});
}

void Coordinator::DismissLeavers(const absl::Status& saved) {
  // The order is reversed so that the coordinator's own daemon is dismissed last.
  for (auto entry = cluster_.members.rbegin(); entry != cluster_.members.rend(); ++entry) {
    auto& [index, member] = *entry;
    if (member.leaving && !std::exchange(member.dismissed, true)) {
      cluster_.effects().SendToShard(index, Dismissal(saved));
    }
  }
}

// Otherwise the keepers would hold the memory for minutes after the daemons have gone. But a
// directory that only shard 0's node has may leave with it, so then the shards that stay keep their
// copies for its successor.
void Coordinator::DropSavedJobs() {
  const auto is_leaving = [&](std::uint32_t index) {
    return cluster_.members.contains(index) && cluster_.members.at(index).leaving;
  };
  const bool directory_leaves =
      is_leaving(0) && std::ranges::any_of(cluster_.members, [](const auto& entry) {
        return entry.second.hello.lacks_snapshot_dir();
      });
  v1::Command drop;
  drop.mutable_drop();
  for (const auto& [name, job] : jobs_) {
    Orders drops = job.copies.ToAll(drop);
    std::erase_if(drops,
                  [&](const Order& each) { return directory_leaves && !is_leaving(each.member); });
    cluster_.Tell(drops);
  }
}

// A spare may hold copies from before a resize, even if it joins much later.
void Coordinator::EmptySpares() {
  for (auto spare = cluster_.members.lower_bound(cluster_.size); spare != cluster_.members.end();
       ++spare) {
    Cluster::Member& member = spare->second;
    if (!member.enlisted && !member.hello.holds_copies()) continue;
    const auto awaits_spare = [&](const auto& entry) {
      return std::ranges::count(entry.second->Unanswered(), spare->first) > 0;
    };
    if (HasSuspendedJobs() || std::ranges::any_of(cluster_.rounds, awaits_spare)) continue;
    member.enlisted = false;
    member.hello.set_holds_copies(false);
    v1::Command command;
    command.mutable_stamp()->mutable_epoch()->set_number(
        std::max(cluster_.epoch.number(), member.hello.epoch()));
    command.mutable_begin_epoch()->set_drop_copies(true);
    cluster_.effects().SendToShard(spare->first, command);
  }
}

// Begins a new epoch on every daemon that may hold a copy. None of them obeys an earlier
// coordinator from then on.
Task Coordinator::FenceMembers(std::vector<Held>& held) {
  std::uint64_t highest = cluster_.epoch.number();
  for (const auto& entry : cluster_.members)
    highest = std::max(highest, entry.second.hello.epoch());
  cluster_.epoch.set_number(highest + 1);
  cluster_.epoch.set_id(cluster_.Random());
  cluster_.effects().CatalogEpoch(cluster_.epoch.number());
  v1::Command command;
  *command.mutable_stamp()->mutable_epoch() = cluster_.epoch;
  auto& addresses = *command.mutable_begin_epoch()->mutable_addresses();
  for (const auto& [index, member] : cluster_.members) addresses[index] = member.hello.address();
  Orders orders;
  for (auto& [index, member] : cluster_.members) {
    member.enlisted |= index < cluster_.size || member.hello.holds_copies();
    if (member.enlisted) orders.push_back({index, command});
  }
  Answers answers;
  Task begin = cluster_.Ask("", orders, &answers);
  CO_RETURN_IF_ERROR(co_await begin);
  held.clear();
  for (std::size_t i = 0; i < orders.size(); ++i) {
    for (const auto& holding : answers[i].holdings()) held.push_back({orders[i].member, holding});
  }
  co_return absl::OkStatus();
}

// Fails with ABORTED if it must begin again, with more shards.
Task Coordinator::StartEpoch() {
  std::vector<Held> held;
  CO_RETURN_IF_ERROR(co_await FenceMembers(held));

  // The directory, not the catalog, says what can be restored.
  absl::StatusOr<Survey> survey;
  Task scan = cluster_.OnDisk<absl::StatusOr<Survey>>("", ScanAndSweep, survey);
  CO_RETURN_IF_ERROR(co_await scan);
  cluster_.owner_file = survey->owner_file;

  // If the cluster was resized, what seem to be spares may hold the only copies of some shards.
  if (!knows_size_ && !survey->jobs.empty()) {
    co_await Until([&] {
      return cluster_.uptime() >= cluster_.settings().rejoin_time || SomeMemberHoldsCopies();
    });
  }
  while (std::ranges::any_of(cluster_.members, [](const auto& entry) {
    return !entry.second.enlisted && entry.second.hello.holds_copies();
  })) {
    CO_RETURN_IF_ERROR(co_await FenceMembers(held));
  }
  if (!knows_size_) {
    const std::uint32_t assumed = cluster_.size;
    SetSize(std::max(assumed, LatestShardCount(held)));
    if (cluster_.size > assumed) co_return Aborted("the cluster is larger than --shards says");
  }
  Task claim = ClaimCopies(cluster_, std::move(held), survey->jobs,
                           std::bind_front(&Coordinator::JobNamed, this));
  CO_RETURN_IF_ERROR(co_await claim);
  for (auto& [index, member] : cluster_.members) {
    if (member.enlisted) member.hello.set_holds_copies(false);  // The jobs account for them now.
  }
  FindJobs(survey->jobs);
  cluster_.effects().Log(
      {Severity::kInfo, absl::StrCat("epoch ", cluster_.epoch.number(), " has ", cluster_.size,
                                     cluster_.size == 1 ? " shard" : " shards")});
  co_return absl::OkStatus();
}

void Coordinator::FindJobs(const std::vector<snapshot::StoredJob>& stored) {
  // A job whose folder is missing keeps its list of snapshots, and so stays offline. If it were
  // forgotten, a trainer that resumes it would begin again at step 0.
  for (auto& [name, job] : jobs_) {
    if (std::exchange(job.being_deleted, false)) job.snapshots.Clear();
  }
  std::set<std::string> unreadable;
  for (const snapshot::StoredJob& found : stored) {
    if (found.IsEmpty()) continue;
    Job& job = JobNamed(found.name);
    if (job.suspended && !found.head_status.ok()) continue;  // Its next snapshot mends the head.
    job.presence = Job::Presence::kOffline;
    AdoptStoredPolicy(job, found);
    job.snapshots = IndexOf(found);
    job.offline_reason = std::string(found.head_status.message());
    if (!found.head_status.ok()) unreadable.insert(job.name);
  }
  for (auto& [name, job] : jobs_) {
    if (job.presence == Job::Presence::kAbsent) continue;
    if (unreadable.contains(name)) {
      job.unloaded = false;
    } else if (!job.suspended && job.snapshots.head().empty() &&
               job.snapshots.snapshots().empty()) {
      job.Log(Severity::kError,
              absl::StrCat("lost at step ", job.state.step(), ", since it has no snapshot"));
      job.unloaded = false;
      job.Forget();
    } else if (!job.unloaded) {
      job.reviving = true;
      ++reviving_jobs_;
      job.operations.EnqueueFirst({"loading",
                                   job.suspended ? Reinstate(job) : ReviveAfterReinstatements(job),
                                   [this, &job = job](const absl::Status&) {
                                     job.reviving = false;
                                     --reviving_jobs_;
                                   }});
    }
  }
}

void Coordinator::EndEpoch(const std::string& reason, bool suspend) {
  phase_ = Phase::kWaiting;
  starting_.reset();
  stop_pause_ = stop_again_at_ = {};
  for (auto& [name, job] : jobs_) {
    job.GoOffline(Unavailable(reason), suspend && CanSuspend(job));
  }
  WakeAll();
}

}  // namespace paramd::server
