#include "server/coordinator/saving.h"

#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/snapshots.h"

namespace paramd::server {
namespace {

using snapshot::Store;

bool HeadIsCurrent(const Job& job) { return job.current_snapshots.contains(job.snapshots.head()); }

// Tells those who wait. Only the first outcome counts.
void Settle(Job& job, Save& save, const absl::Status& status) {
  if (save.outcome) return;
  save.outcome = Annotate(status, "snapshot " + Quoted(save.info.name()) + " failed");
  if (status.ok()) {
    job.tally.CountSnapshot(job.cluster.uptime() - save.cut_at);
  } else {
    job.tally.CountFailedSnapshot();
    job.snapshot_error = std::string(save.outcome->message());
    job.Log(Severity::kError, job.snapshot_error);
  }
  for (const std::function<void()>& waiter : std::exchange(save.waiters, {})) waiter();
}

// Ends once the shards have written their files, or have been told to stop.
Task AwaitFiles(Job& job, Round& round) {
  const auto is_over = [&] { return round.done() || !round.CheckPace().ok(); };
  co_await Until([&] { return is_over() || !round.status().ok(); });
  absl::Status status = round.status();
  status.Update(round.CheckPace());
  if (round.done()) co_return status;
  v1::Command command = job.NewCommand();
  command.mutable_abandon_save()->set_command_id(round.id());
  job.cluster.Tell(command);
  co_await Until(is_over);
  co_return status;
}

Task Commit(Job& job, Save& save, v1::Manifest& manifest) {
  absl::StatusOr<v1::SnapshotInfo> committed;
  Task commit = job.cluster.OnDisk<absl::StatusOr<v1::SnapshotInfo>>(
      [manifest](const Store& store) { return store.Commit(manifest); }, committed);
  CO_RETURN_IF_ERROR(co_await commit);
  *job.snapshots.add_snapshots() = save.info = *committed;
  if (save.changes == job.changes) job.current_snapshots.insert(save.info.name());
  if (!save.info.weights_only()) {
    const bool had_unsaved_write = job.view.unsaved_write();
    AdoptHead(job, manifest);
    if (had_unsaved_write) job.Publish();
  }
  job.Record();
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
    if (automatic[i] == job.snapshots.head()) continue;
    Task remove = DeleteSnapshot(job, automatic[i]);
    const absl::Status removed = co_await remove;
    if (!removed.ok()) job.Log(Severity::kWarning, std::string(removed.message()));
  }
  co_return absl::OkStatus();
}

Task Write(Job& job, std::shared_ptr<Save> save, std::unique_ptr<Round> round,
           v1::Manifest manifest) {
  absl::Status status = co_await AwaitFiles(job, *round);
  if (status.ok()) {
    for (const auto& answer : round->TakeAnswers()) {
      manifest.mutable_files()->MergeFrom(answer.files());
    }
    status = co_await Commit(job, *save, manifest);
  }
  round.reset();
  if (status.ok()) {
    Settle(job, *save, status);
    // If the catalog was lost, the job's own policy returns only with its trainers. A snapshot on
    // request may come before them.
    if (save->info.automatic()) status = co_await Prune(job);
    co_return status;
  }
  if (absl::IsDeadlineExceeded(status)) Settle(job, *save, status);  // The sweep may hang too.
  Task sweep =
      job.cluster.OnDisk([name = job.name](const Store& store) { return store.Sweep(name); });
  (co_await sweep).IgnoreError();  // The next sweep tries again.
  co_return status;
}

// The archive is idle. The shards get their commands now, ahead of the next update's.
void Cut(Job& job, v1::SnapshotInfo info) {
  info.set_step(job.state.step());
  info.set_created_unix_ms(
      std::chrono::floor<std::chrono::milliseconds>(job.cluster.now().time_since_epoch()).count());
  if (!info.weights_only()) RestartSchedule(job);
  v1::Manifest manifest;
  manifest.set_job(job.name);
  *manifest.mutable_info() = info;
  *manifest.mutable_spec() = job.spec;
  *manifest.mutable_state() = job.state;
  if (job.frozen_files) {
    manifest.mutable_files()->Add(job.frozen_files->begin(), job.frozen_files->end());
  }
  v1::Command command = job.NewCommand();
  command.mutable_save()->set_job(job.name);
  command.mutable_save()->set_frozen(!job.frozen_files);
  command.mutable_save()->set_weights_only(info.weights_only());
  auto round =
      std::make_unique<Round>(job.cluster, job.name, std::vector(job.cluster.size, command));
  const auto save = job.save = std::make_shared<Save>(Save{std::move(info), job.changes});
  save->cut_at = job.cluster.uptime();
  job.archive.Enqueue({"snapshotting", Write(job, save, std::move(round), std::move(manifest)),
                       [&job, save](const absl::Status& status) { Settle(job, *save, status); }});
}

void CutAutomatically(Job& job) {
  v1::SnapshotInfo info;
  info.set_automatic(true);
  info.set_name(absl::StrCat("auto-", job.state.step()));
  for (int count = 2; FindSnapshot(job, info.name()) != nullptr; ++count) {
    info.set_name(absl::StrCat("auto-", job.state.step(), "-", count));
  }
  Cut(job, std::move(info));
}

// Whether asking for `wanted` again would give `existing`, had the job not changed.
bool IsSameRequest(const v1::SnapshotInfo& existing, const v1::SnapshotInfo& wanted) {
  return existing.name() == wanted.name() && !existing.automatic() &&
         existing.weights_only() == wanted.weights_only();
}

bool Satisfies(const Job& job, const v1::SnapshotInfo& existing, const v1::SnapshotInfo& wanted) {
  return IsSameRequest(existing, wanted) && job.current_snapshots.contains(existing.name());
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

// Sets `save` to the snapshot that answers the request: a new one, or the same one asked for
// before.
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

bool IsDue(const Job& job) {
  const std::uint64_t steps = job.policy.snapshot_every_steps;
  const Seconds interval = job.policy.snapshot_every;
  return (steps > 0 && job.state.step() / steps > job.scheduled_from_step / steps) ||
         (interval > Seconds(0) && job.cluster.uptime() - job.scheduled_from >= interval);
}

}  // namespace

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
    if (const absl::Status disk = job.cluster.CheckDiskAnswers(); !disk.ok()) {
      Settle(job, *job.save, disk);
    }
  }
  if (job.operations.idle() && job.archive.idle() && IsDue(job) && !HeadIsCurrent(job) &&
      job.CheckUsable().ok()) {
    CutAutomatically(job);
  }
}

Task SaveAutomatically(Job& job) {
  if (!job.view.damage().empty()) co_return FailedPrecondition(job.view.damage());
  CO_RETURN_IF_ERROR(co_await AwaitArchive(job));
  if (HeadIsCurrent(job)) co_return absl::OkStatus();
  CutAutomatically(job);
  const std::shared_ptr<Save> save = job.save;
  co_await Until([&] { return save->outcome.has_value(); });
  co_return save->outcome.value_or(absl::OkStatus());
}

Task Park(Job& job) {
  absl::Status status;
  if (job.CheckUsable().ok()) status = co_await SaveAutomatically(job);
  (co_await AwaitArchive(job)).IgnoreError();  // Old snapshots are being deleted.
  job.parked = Annotate(status, "job " + Quoted(job.name));
  co_await Until([&] { return !job.parked; });
  co_return status;
}

}  // namespace paramd::server
