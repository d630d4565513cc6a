#include "server/coordinator/reinstating.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/text.h"
#include "server/coordinator/loading.h"
#include "server/coordinator/recording.h"
#include "server/coordinator/saving.h"
#include "server/coordinator/snapshots.h"
#include "server/coordinator/standbys.h"

namespace paramd::server {
namespace {

using Holding = v1::ShardMessage::Holding;
using Directory = std::map<std::string, const snapshot::StoredJob*>;  // By job.

std::uint64_t JobIdOf(const Holding& holding) {
  return holding.standby_of() != 0 ? holding.standby_of() : holding.stamp().job_id();
}

Copy CopyOf(const Held& held) {
  return {.member = held.member,
          .id = held.holding.stamp().job_id(),
          .host_bytes = held.holding.host_bytes()};
}

// Whether the memory that `record` describes follows from the directory's head. It does not if a
// restore has set another head, or if another cluster has used the directory meanwhile. Memory is
// trusted over a head that is missing or unreadable, which the job's next snapshot mends.
bool FollowsFromHead(const v1::JobRecord& record, const Directory& directory) {
  const auto stored = directory.find(record.job());
  if (stored == directory.end()) return true;
  const v1::SnapshotList list = IndexOf(*stored->second);
  const auto head = std::ranges::find(list.snapshots(), list.head(), &v1::SnapshotInfo::name);
  if (head == list.snapshots().end()) return true;
  return std::ranges::any_of(record.heads(), [&](const v1::SnapshotInfo& known) {
    const bool is_dated = known.created_unix_ms() != 0 && head->created_unix_ms() != 0;
    return known.name() == head->name() &&
           (!is_dated || known.created_unix_ms() == head->created_unix_ms());
  });
}

// Whether the directory has only earlier steps of that very job. It does when shard 0's node
// returns after the job has gone on with another.
bool IsLeftBehind(const Directory& directory, const v1::JobRecord& record) {
  const auto found = directory.find(record.job());
  if (found == directory.end()) return false;
  const snapshot::StoredJob& stored = *found->second;
  const auto head = std::ranges::find(stored.snapshots, stored.head, &v1::SnapshotInfo::name);
  return stored.lasting_id != 0 && stored.lasting_id == record.state().lasting_id() &&
         head != stored.snapshots.end() && head->step() < record.state().step();
}

// Suspends the job whose record `held` has, unless it is gone or the coordinator knows better.
Task Recall(Cluster& cluster, const Held& held, const Directory& directory,
            const std::function<Job&(const std::string&)>& job_named) {
  v1::Command command;
  command.mutable_recall();
  Answers answers;
  Task ask = cluster.Ask("", Orders(1, CopyOf(held).With(command)), &answers);
  CO_RETURN_IF_ERROR(co_await ask);
  absl::StatusOr<v1::JobRecord> record = ReadRecord(answers.front().record());
  if (!record.ok()) co_return record.status();
  Job& job = job_named(record->job());
  const bool exists = directory.contains(job.name) || !job.snapshots.head().empty();
  if (job.suspended || job.unloaded || job.being_deleted) co_return absl::OkStatus();
  // The old directory may have been lost with shard 0. If shard 0 still has the record, it was
  // given another directory on purpose.
  job.lost_its_head = held.member != 0 && record->directory_id() != cluster.directory_id() &&
                      (!exists || IsLeftBehind(directory, *record));
  if (job.lost_its_head) {
    job.Log(Severity::kWarning, "its head is not in this directory, so it is saved anew");
    record->clear_frozen_files();
    record->clear_current_snapshots();
  } else if (!exists || !FollowsFromHead(*record, directory)) {
    job.Log(Severity::kWarning, "dropped from memory, since the snapshot directory has moved on");
    co_return absl::OkStatus();
  }
  // The snapshots say when the next is due, or a coordinator that often dies would never take one.
  const v1::SnapshotInfo latest = *record->heads().rbegin();
  job.scheduled_from_step = latest.step();
  job.scheduled_from = cluster.uptime() -
                       (cluster.now() - Time(std::chrono::milliseconds(latest.created_unix_ms())));
  if (directory.contains(job.name)) job.snapshots = IndexOf(*directory.at(job.name));
  // An earlier coordinator may have gone on from this record, so none of its numbers can be reused.
  record->mutable_stamp()->set_attempt(cluster.Random() >> 2U);
  job.version_gap = cluster.Random() >> 32U;
  AdoptRecord(job, *std::move(record));
  job.spec = answers.front().allocated().spec();
  job.presence = Job::Presence::kOffline;
  job.suspended = true;
  co_return absl::OkStatus();
}

// The newest record of each job comes first, so it is the one that counts.
Task RecallJobs(Cluster& cluster, std::vector<Held> held, const Directory& directory,
                const std::function<Job&(const std::string&)>& job_named) {
  std::set<std::uint64_t> known;
  for (const auto& [name, job] : cluster.jobs) {
    if (job->suspended) known.insert(job->view.stamp().job_id());
  }
  std::ranges::stable_sort(held, std::greater(),
                           [](const Held& each) { return each.holding.record_serial(); });
  for (const Held& each : held) {
    if (each.holding.record_serial() == 0 || !known.insert(JobIdOf(each.holding)).second) continue;
    (co_await Recall(cluster, each, directory, job_named)).IgnoreError();
  }
  co_return absl::OkStatus();
}

// A copy can miss only the last update, since it has answered the seal of every later step.
bool MissedUpdate(const Job& job, const Holding& holding) {
  if (!job.last_update || !holding.sealed()) return false;
  const v1::Stamp& sealed = job.last_update->apply().sealed();
  return holding.stamp().attempt() == sealed.attempt() &&
         holding.stamp().version() == sealed.version();
}

bool IsOfUse(const Job& job, const Holding& holding) {
  const bool is_there = holding.stamp().version() == job.view.stamp().version();
  return !holding.unfilled() && ((is_there && !holding.updating()) || MissedUpdate(job, holding));
}

// Gives the job those of `held` that are of use. Returns false unless they cover every shard.
bool Gather(Job& job, const std::vector<Held>& held) {
  if (held.empty()) return false;
  const std::uint32_t shard_count = held.front().holding.shard_count();
  std::map<std::uint32_t, Copy> primaries;
  Copies copies;
  std::vector<TierBytes> footprints(job.cluster.size);
  for (const Held& each : held) {
    const Holding& holding = each.holding;
    job.record.serial = std::max(job.record.serial, holding.record_serial());
    if (!IsOfUse(job, holding)) continue;
    Copy copy = CopyOf(each);
    copy.missed_update = MissedUpdate(job, holding);
    (holding.standby_of() == 0 ? primaries : copies.standbys).emplace(holding.shard(), copy);
    if (holding.standby_of() == 0 && each.member < footprints.size()) {
      footprints[each.member] = {holding.gpu_bytes(), holding.host_bytes()};
    }
  }
  for (std::uint32_t shard = 0; shard < shard_count; ++shard) {
    const auto found =
        primaries.contains(shard) ? primaries.extract(shard) : copies.standbys.extract(shard);
    if (!found) {
      job.Log(Severity::kWarning, absl::StrCat("no copy of shard ", shard, " is left"));
      return false;
    }
    copies.primaries.push_back(found.mapped());
  }
  job.copies = std::move(copies);
  job.SetFootprints(std::move(footprints));
  return true;
}

// Brings the copies to the job's last step, under a new stamp. The record comes first: one copy may
// have a step that another lacks, and from here on all must agree.
Task Resume(Job& job) {
  v1::Stamp& stamp = *job.view.mutable_stamp();
  *stamp.mutable_epoch() = job.cluster.epoch;
  stamp.set_attempt(stamp.attempt() + 1);
  stamp.set_step(job.state.step());
  CO_RETURN_IF_ERROR(co_await RecordAnew(job));
  const auto roll_forward = [&](Copy& copy) {
    if (!std::exchange(copy.missed_update, false) || !job.last_update) return;
    job.Log(Severity::kInfo,
            absl::StrCat("shard ", copy.member, " gets the update that it missed"));
    job.cluster.Tell({copy.With(*job.last_update)});
  };
  for (Copy& primary : job.copies.primaries) roll_forward(primary);
  for (auto& [shard, standby] : job.copies.standbys) roll_forward(standby);
  v1::Command command = job.NewCommand();
  command.mutable_reinstate();
  Answers answers;
  Task reinstate = job.cluster.Ask(job.name, job.copies.ToAll(command), &answers);
  CO_RETURN_IF_ERROR(co_await reinstate);
  job.copies.NoteLasting(answers);
  co_return absl::OkStatus();
}

// The standbys of `lost` must be back in their own places, beside new primaries.
Task FillPrimaries(Job& job, const std::vector<std::uint32_t>& lost) {
  Orders allocations;
  Orders fills;
  for (const std::uint32_t shard : lost) {
    const Order blank = job.copies.primaries[shard].With(job.NewCommand());
    v1::Command::Allocate& allocate = *allocations.emplace_back(blank).command.mutable_allocate();
    *allocate.mutable_spec() = job.spec;
    allocate.set_shard_count(job.cluster.size);
    allocate.set_unfilled(true);
    v1::Command::Fill& fill = *fills.emplace_back(blank).command.mutable_fill();
    *fill.mutable_source() = SourceFor(job.cluster, job.copies.standbys.at(shard));
    *fill.mutable_state_bytes() = job.state.state_bytes();
  }
  Answers answers;
  Task allocate = job.cluster.Ask(job.name, std::move(allocations), &answers);
  CO_RETURN_IF_ERROR(co_await allocate);
  for (auto answer = answers.begin(); const std::uint32_t shard : lost) {
    job.footprints[shard].gpu += answer->gpu_bytes();
    job.footprints[shard].host += answer->host_bytes();
    job.copies.primaries[shard].why_not_lasting = answer->why_not_lasting();
    ++answer;
  }
  if (lost.front() == 0) CO_RETURN_IF_ERROR(co_await RecordAnew(job));
  Task fill = job.cluster.Ask(job.name, std::move(fills));
  co_return co_await fill;
}

// Makes a primary for each shard that a standby stands in for. On failure the standbys go on
// standing in.
Task ReplacePrimaries(Job& job) {
  const std::uint64_t job_id = job.view.stamp().job_id();
  Copies& copies = job.copies;
  std::vector<std::uint32_t> lost;
  for (std::uint32_t shard = 0; shard < job.cluster.size; ++shard) {
    if (copies.primaries[shard].id == job_id) continue;
    lost.push_back(shard);
    copies.standbys[shard] = std::exchange(copies.primaries[shard], {shard, job_id});
  }
  if (lost.empty()) co_return absl::OkStatus();
  const absl::Status status = co_await FillPrimaries(job, lost);
  if (status.ok()) {
    job.Log(Severity::kInfo, absl::StrCat("filled ", NameShards(lost), " from the standbys"));
    co_return status;
  }
  job.Log(Severity::kWarning, absl::StrCat("cannot use its standbys: ", status.message()));
  v1::Command drop;
  drop.mutable_drop();
  for (const std::uint32_t shard : lost) {
    const Copy standby = copies.standbys.extract(shard).mapped();
    job.cluster.Tell({std::exchange(copies.primaries[shard], standby).With(drop)});
  }
  co_return status;
}

// The last epoch may have ended between a change to the disk and the news of it.
void ReviewSnapshots(Job& job) {
  job.save.reset();
  std::erase_if(job.current_snapshots,
                [&](const std::string& name) { return FindSnapshot(job, name) == nullptr; });
  if (HeadIsCurrent(job)) job.view.set_unsaved_write(false);
}

}  // namespace

bool CanSuspend(const Job& job) {
  if (job.suspended) return true;
  return job.CheckUsable().ok() && !job.view.writing() && !job.being_deleted &&
         !job.snapshots.head().empty();
}

Task ClaimCopies(Cluster& cluster, std::vector<Held> held,
                 const std::vector<snapshot::StoredJob>& stored,
                 std::function<Job&(const std::string&)> job_named) {
  Directory directory;
  for (const snapshot::StoredJob& found : stored) {
    if (!found.IsEmpty()) directory[found.name] = &found;
  }
  for (const auto& [name, job] : cluster.jobs) {
    if (!job->suspended) continue;
    const v1::JobRecord record = DraftRecord(*job);
    job->current_snapshots = {record.current_snapshots().begin(), record.current_snapshots().end()};
    if (!FollowsFromHead(record, directory)) job->Unload();
  }
  Task recall = RecallJobs(cluster, held, directory, job_named);
  CO_RETURN_IF_ERROR(co_await recall);

  std::map<std::uint64_t, std::vector<Held>> by_job;
  for (const Held& each : held) by_job[JobIdOf(each.holding)].push_back(each);
  v1::Command drop;
  drop.mutable_drop();
  std::set<std::pair<std::uint32_t, std::uint64_t>> claimed;
  for (const auto& [name, job] : cluster.jobs) {
    if (job->suspended && !Gather(*job, by_job[job->view.stamp().job_id()])) job->Unload();
    for (const auto& [member, command] : job->copies.ToAll(drop)) {
      claimed.emplace(member, command.stamp().job_id());
    }
  }
  Orders drops;
  for (const Held& each : held) {
    const Copy copy = CopyOf(each);
    if (!claimed.contains({copy.member, copy.id})) drops.push_back(copy.With(drop));
  }
  Task give_up = cluster.Ask("", std::move(drops));
  co_return co_await give_up;
}

Task Reinstate(Job& job) {
  ReviewSnapshots(job);
  if (const absl::Status resumed = co_await Resume(job); !resumed.ok()) {
    job.Log(Severity::kError, absl::StrCat("cannot be reinstated: ", resumed.message()));
    CO_RETURN_IF_ERROR(co_await GiveUpMemory(job));
    co_return co_await Revive(job);
  }
  // The catalog lacks a step that was recorded just before the coordinator died.
  if (job.state.has_last()) job.cluster.effects().CatalogStep(job.name, job.state.last());
  if (job.copies.primaries.size() != job.cluster.size) co_return co_await Revive(job);
  if (const absl::Status replaced = co_await ReplacePrimaries(job); !replaced.ok()) {
    co_return co_await Revive(job);
  }
  std::vector<std::uint32_t> beside;
  for (const auto& [shard, standby] : job.copies.standbys) {
    if (!IsApart(job.cluster, shard, standby)) beside.push_back(shard);
  }
  Task retire = RetireStandbys(job, beside, "a shard has moved to its standby's node");
  CO_RETURN_IF_ERROR(co_await retire);
  if (std::exchange(job.lost_its_head, false) || job.snapshots.head().empty()) {
    (co_await SaveAutomatically(job)).IgnoreError();
  }
  job.tend_standbys_at = {};
  job.suspended = false;
  job.presence = Job::Presence::kLoaded;
  job.view.set_discards(0);
  job.view.set_pausing(false);
  job.Publish();
  job.UpdateCatalog();
  job.Log(Severity::kInfo, absl::StrCat("reinstated at step ", job.state.step()));
  co_return absl::OkStatus();
}

}  // namespace paramd::server
