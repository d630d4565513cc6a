#include "server/coordinator/saving.h"

#include <algorithm>

#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/frozen_files.h"
#include "server/coordinator/recording.h"
#include "server/coordinator/snapshots.h"

namespace paramd::server {
namespace {

using snapshot::Store;

// By default, snapshots are being written for this share of the time, within these bounds. Steps go
// on meanwhile, so training loses less than that.
constexpr double kSnapshotShare = 0.02;
constexpr Seconds kShortestInterval(30);
constexpr Seconds kLongestInterval(900);

// A stop may have to wait for one snapshot before it takes its own, so half is the limit.
void WarnIfStopCouldBeCutShort(Job& job, Seconds taken) {
  const std::optional<Seconds> grace = job.cluster.settings().grace_period;
  if (!grace || taken <= *grace / 2) return;
  job.Log(Severity::kWarning,
          absl::StrCat("a snapshot took ", taken.count(), " s, which is over half of the ",
                       grace->count(), " s that a stop may take; lengthen the grace period"));
}

// Sets the snapshot's outcome and calls its waiters. Only the first call has any effect.
void Settle(Job& job, Save& save, const absl::Status& status) {
  if (save.outcome) return;
  save.outcome = Annotate(status, "snapshot " + Quoted(save.info.name()) + " failed");
  const Seconds taken = job.cluster.uptime() - save.cut_at;
  // A snapshot that the end of an epoch has cut short says nothing about the disk.
  if (save.is_usual && !absl::IsUnavailable(status)) job.snapshot_cost = taken;
  if (status.ok()) {
    job.tally.CountSnapshot(taken);
    WarnIfStopCouldBeCutShort(job, taken);
  } else {
    job.tally.CountFailedSnapshot();
    job.snapshot_error = std::string(save.outcome->message());
    job.Log(Severity::kError, job.snapshot_error);
  }
  for (const std::function<void()>& waiter : std::exchange(save.waiters, {})) waiter();
}

std::unique_ptr<Round> StartSaving(Job& job, v1::Command::Save save) {
  if (save.frozen()) job.frozen_read_at = job.cluster.uptime();
  save.set_job(job.name);
  save.set_owner_file(job.cluster.owner_file);
  v1::Command command = job.NewCommand();
  *command.mutable_save() = std::move(save);
  return std::make_unique<Round>(job.cluster, job.name, job.copies.ToPrimaries(command));
}

// Waits for the shards to write their files, and adds them to the manifest. If a shard fails or is
// too slow, the others are told to stop.
Task AwaitFiles(Job& job, std::unique_ptr<Round> started, v1::Manifest& manifest) {
  // A local ends with the coroutine's body, whereas a parameter lives as long as its Task.
  const std::unique_ptr<Round> owned = std::move(started);
  Round& round = *owned;
  const auto is_over = [&] { return round.done() || !round.CheckPace().ok(); };
  co_await Until([&] { return is_over() || !round.status().ok(); });
  absl::Status status = round.status();
  status.Update(round.CheckPace());
  if (round.done()) {
    for (const auto& answer : round.TakeAnswers()) {
      manifest.mutable_files()->MergeFrom(answer.files());
    }
    co_return status;
  }
  v1::Command command = job.NewCommand();
  command.mutable_abandon_save()->set_command_id(round.last_id());
  job.cluster.Tell(job.copies.ToPrimaries(command));
  co_await Until(is_over);
  co_return status;
}

// Adds the inherited files to the manifest, or new ones if they have gone bad. Frozen tensors
// cannot change while the archive is busy, so the shards still hold them as they were at the cut.
Task InheritFrozenFiles(Job& job, std::vector<v1::SnapshotFile> files, v1::Manifest& manifest) {
  const absl::Status checked = co_await CheckFrozenFiles(job, files);
  if (checked.ok()) manifest.mutable_files()->Add(files.begin(), files.end());
  if (checked.ok() || absl::IsDeadlineExceeded(checked)) co_return checked;
  job.Log(Severity::kWarning,
          absl::StrCat(checked.message(), "; the frozen weights are written again from memory"));
  DistrustFrozenFiles(job);
  v1::Command::Save save;
  save.set_frozen(true);
  save.set_frozen_only(true);
  Task write = AwaitFiles(job, StartSaving(job, save), manifest);
  co_return co_await write;
}

Task Commit(Job& job, Save& save, v1::Manifest& manifest) {
  absl::StatusOr<v1::SnapshotInfo> committed;
  Task commit = job.cluster.OnDisk<absl::StatusOr<v1::SnapshotInfo>>(
      job.name, [manifest](const Store& store) { return store.Commit(manifest); }, committed);
  if (const absl::Status status = co_await commit; !status.ok()) {
    const absl::Status listed = co_await ListAgain(job);
    if (IsOutage(status) || !listed.ok()) job.doubtful_heads.push_back(save.info);
    co_return status;
  }
  *job.snapshots.add_snapshots() = save.info = *committed;
  if (save.changes == job.changes) job.current_snapshots.insert(save.info.name());
  if (!save.info.weights_only()) {
    const bool had_unsaved_write = job.view.unsaved_write();
    AdoptHead(job, manifest);
    if (had_unsaved_write) job.Publish();
  }
  job.UpdateCatalog();
  job.snapshot_error.clear();
  job.Log(Severity::kInfo,
          absl::StrCat("saved step ", save.info.step(), " as snapshot ", Quoted(save.info.name()),
                       " (", FormatBytes(save.info.bytes()), ")"));
  co_return absl::OkStatus();
}

// Deletes the automatic snapshots past the latest few. The head stays, however old it is.
Task Prune(Job& job) {
  std::vector<std::string> automatic;
  for (const v1::SnapshotInfo& info : job.snapshots.snapshots()) {
    if (info.automatic()) automatic.push_back(info.name());
  }
  for (std::size_t i = 0; i + job.policy.keep_snapshots < automatic.size(); ++i) {
    if (automatic[i] == job.snapshots.head() || IsBeingForked(job, automatic[i])) continue;
    Task remove = DeleteSnapshot(job, automatic[i]);
    const absl::Status removed = co_await remove;
    if (!removed.ok()) job.Log(Severity::kWarning, std::string(removed.message()));
  }
  co_return absl::OkStatus();
}

// The record must name the snapshot before it becomes the head, or a new coordinator would take it
// for a restore.
Task Write(Job& job, std::shared_ptr<Save> save, Task recorded, std::unique_ptr<Round> round,
           std::vector<v1::SnapshotFile> inherited, v1::Manifest manifest) {
  Task files = AwaitFiles(job, std::move(round), manifest);
  absl::Status status = co_await files;
  if (status.ok()) status = co_await recorded;
  if (status.ok()) {
    Task inherit = InheritFrozenFiles(job, std::move(inherited), manifest);
    status = co_await inherit;
  }
  if (status.ok()) status = co_await Commit(job, *save, manifest);
  if (status.ok()) {
    Settle(job, *save, status);
    if (save->info.automatic()) status = co_await Prune(job);
    co_return status;
  }
  // A timeout is reported at once, since the sweep may hang too.
  if (absl::IsDeadlineExceeded(status)) Settle(job, *save, status);
  Task sweep = job.cluster.OnDisk(
      job.name, [name = job.name](const Store& store) { return store.Sweep(name); });
  (co_await sweep).IgnoreError();  // The next sweep tries again.
  co_return status;
}

// Starts a snapshot. The archive must be idle. The shards get their commands at once, so these come
// before the next update.
void Cut(Job& job, v1::SnapshotInfo info) {
  info.set_step(job.state.step());
  info.set_created_unix_ms(
      std::chrono::floor<std::chrono::milliseconds>(job.cluster.now().time_since_epoch()).count());
  if (!info.weights_only()) RestartSchedule(job);
  if (job.attempt.is_lent) job.lent_snapshot = info.name();
  v1::Manifest manifest;
  manifest.set_job(job.name);
  *manifest.mutable_info() = info;
  *manifest.mutable_spec() = job.spec;
  *manifest.mutable_state() = job.state;
  *manifest.mutable_policy() = job.own_policy;
  v1::Command::Save command;
  command.set_frozen(!job.frozen_files);
  command.set_weights_only(info.weights_only());
  std::unique_ptr<Round> round = StartSaving(job, command);
  auto inherited = job.frozen_files.value_or(std::vector<v1::SnapshotFile>());
  const auto save = job.save = std::make_shared<Save>(Save{std::move(info), job.changes});
  save->cut_at = job.cluster.uptime();
  save->is_usual = !command.frozen() && !command.weights_only();
  Task recorded = AwaitRecord(SendRecord(job, DraftRecord(job)));
  job.archive.Enqueue({"snapshotting",
                       Write(job, save, std::move(recorded), std::move(round), std::move(inherited),
                             std::move(manifest)),
                       [&job, save](const absl::Status& status) { Settle(job, *save, status); }});
}

// Whether asking for `wanted` again would give `existing`, had the job not changed.
bool IsSameRequest(const v1::SnapshotInfo& existing, const v1::SnapshotInfo& wanted) {
  return existing.name() == wanted.name() && !existing.automatic() &&
         existing.weights_only() == wanted.weights_only();
}

bool Satisfies(const Job& job, const v1::SnapshotInfo& existing, const v1::SnapshotInfo& wanted) {
  const bool is_lent = existing.name() == job.lent_snapshot && existing.step() == job.state.step();
  return IsSameRequest(existing, wanted) &&
         (is_lent || job.current_snapshots.contains(existing.name()));
}

// A job can be at one step in several states, so the usual name may be taken.
void ChooseName(const Job& job, v1::SnapshotInfo& wanted) {
  wanted.set_name(absl::StrCat("step-", job.state.step()));
  for (int count = 2;; ++count) {
    const v1::SnapshotInfo* taken = FindSnapshot(job, wanted.name());
    if (taken == nullptr || Satisfies(job, *taken, wanted)) return;
    wanted.set_name(absl::StrCat("step-", job.state.step(), "-", count));
  }
}

// Sets `save` to the snapshot that answers the request: a new one, or an earlier one if the request
// is a repetition.
Task CutOnRequest(Job& job, v1::SnapshotInfo wanted, std::shared_ptr<Save>& save) {
  CO_RETURN_IF_ERROR(job.CheckUsable());
  if (wanted.name().empty()) ChooseName(job, wanted);
  CO_RETURN_IF_ERROR(ValidateName("snapshot", wanted.name()));
  const bool is_under_way = job.save && !job.save->outcome && job.save->changes == job.changes &&
                            IsSameRequest(job.save->info, wanted);
  if (!is_under_way) {
    CO_RETURN_IF_ERROR(co_await AwaitArchive(job));
    if (const v1::SnapshotInfo* taken = FindSnapshot(job, wanted.name())) {
      if (!Satisfies(job, *taken, wanted)) {
        co_return AlreadyExists("job ", Quoted(job.name), " already has a snapshot ",
                                Quoted(wanted.name()), ", of step ", taken->step(),
                                "; delete it or choose another name");
      }
      save = std::make_shared<Save>(Save{.info = *taken, .outcome = absl::OkStatus()});
      co_return absl::OkStatus();
    }
    Cut(job, std::move(wanted));
  }
  save = job.save;
  co_return absl::OkStatus();
}

// Also writes the HEAD file again, in case that file has gone bad.
Task VerifyHead(Job& job) {
  v1::SnapshotInfo head;
  Task verify = VerifySnapshot(job, "", head);
  CO_RETURN_IF_ERROR(co_await verify);
  Task set = job.cluster.OnDisk(job.name, [name = job.name, head](const Store& store) {
    return store.SetHead(name, head.name());
  });
  co_return co_await set;
}

bool IsDue(const Job& job) {
  const std::uint64_t steps = job.policy.snapshot_every_steps;
  const Seconds interval = SnapshotInterval(job);
  return (steps > 0 && job.state.step() / steps > job.scheduled_from_step / steps) ||
         (interval > Seconds(0) && job.cluster.uptime() - job.scheduled_from >= interval);
}

}  // namespace

bool HeadIsCurrent(const Job& job) { return job.current_snapshots.contains(job.snapshots.head()); }

std::shared_ptr<Save> CutAutomatically(Job& job) {
  v1::SnapshotInfo info;
  info.set_automatic(true);
  info.set_name(absl::StrCat("auto-", job.state.step()));
  for (int count = 2; FindSnapshot(job, info.name()) != nullptr; ++count) {
    info.set_name(absl::StrCat("auto-", job.state.step(), "-", count));
  }
  Cut(job, std::move(info));
  return job.save;
}

Seconds SnapshotInterval(const Job& job) {
  return job.policy.snapshot_every.value_or(
      std::clamp(job.snapshot_cost / kSnapshotShare, kShortestInterval, kLongestInterval));
}

void RequestSnapshot(Job& job, const v1::CreateSnapshotRequest& request,
                     std::function<void(absl::StatusOr<v1::SnapshotInfo>)> done) {
  v1::SnapshotInfo wanted;
  wanted.set_name(request.name());
  wanted.set_weights_only(request.weights_only());
  const auto result = std::make_shared<std::shared_ptr<Save>>();
  auto after_cut = [result, background = request.background(),
                    done = std::move(done)](const absl::Status& status) {
    if (!status.ok()) return done(status);
    Save& save = **result;
    const auto answer = [&save, done] {
      const absl::Status outcome = save.outcome.value_or(absl::OkStatus());
      done(outcome.ok() ? absl::StatusOr<v1::SnapshotInfo>(save.info) : outcome);
    };
    if (background || save.outcome) return answer();
    save.waiters.emplace_back(answer);
  };
  job.operations.Enqueue(
      {"snapshotting", CutOnRequest(job, std::move(wanted), *result), std::move(after_cut)});
}

void TendSnapshots(Job& job) {
  if (job.save && !job.save->outcome) {
    if (const absl::Status disk = job.cluster.CheckDiskAnswers(job.name); !disk.ok()) {
      Settle(job, *job.save, disk);
    }
  }
  if (job.operations.idle() && job.archive.idle() && IsDue(job) && !HeadIsCurrent(job) &&
      !job.attempt.is_lent && job.CheckUsable().ok()) {
    CutAutomatically(job);
  }
}

Task SaveAutomatically(Job& job) {
  if (!job.view.damage().empty()) co_return FailedPrecondition(job.view.damage());
  CO_RETURN_IF_ERROR(co_await AwaitArchive(job));
  if (HeadIsCurrent(job)) co_return absl::OkStatus();
  const std::shared_ptr<Save> save = CutAutomatically(job);
  co_await Until([&] { return save->outcome.has_value(); });
  co_return save->outcome.value_or(absl::OkStatus());
}

Task SaveAndVerify(Job& job) {
  CO_RETURN_IF_ERROR(co_await AwaitArchive(job));
  const Seconds began = job.cluster.uptime();
  absl::Status verified;
  if (HeadIsCurrent(job)) {
    verified = co_await VerifyHead(job);
  } else {
    // Saving comes first, since a supervisor may not wait for large frozen files to be read.
    CO_RETURN_IF_ERROR(co_await SaveAutomatically(job));
    if (job.frozen_files && job.frozen_read_at < began) {
      Task verify = VerifyFiles(job, *job.frozen_files);
      verified = co_await verify;
    }
  }
  if (verified.ok() || absl::IsDeadlineExceeded(verified)) co_return verified;
  job.Log(Severity::kWarning, absl::StrCat(verified.message(), "; the job is saved again"));
  job.current_snapshots.clear();
  DistrustFrozenFiles(job);
  co_return co_await SaveAutomatically(job);
}

Task Park(Job& job) {
  absl::Status status;
  if (job.suspended || job.CheckUsable().ok()) status = co_await SaveAndVerify(job);
  (co_await AwaitArchive(job)).IgnoreError();  // Waits until old snapshots have been pruned.
  job.parked = Annotate(status, "job " + Quoted(job.name));
  co_await Until([&] { return !job.parked; });
  co_return status;
}

}  // namespace paramd::server
