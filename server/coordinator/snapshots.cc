#include "server/coordinator/snapshots.h"

#include <algorithm>

#include "core/status.h"
#include "core/text.h"

namespace paramd::server {
namespace {

using Presence = Job::Presence;
using snapshot::Store;

absl::Status CheckSnapshotExists(const Job& job, const std::string& name) {
  RETURN_IF_ERROR(job.CheckExists());
  if (FindSnapshot(job, name) != nullptr) return absl::OkStatus();
  return NotFound("job ", Quoted(job.name), " has no snapshot",
                  name.empty() ? "" : " " + Quoted(name));
}

std::vector<v1::SnapshotFile> FrozenFilesOf(const v1::Manifest& manifest) {
  std::vector<v1::SnapshotFile> files;
  for (const v1::SnapshotFile& file : manifest.files()) {
    if (file.content() == v1::SnapshotFile::FROZEN) files.push_back(file);
  }
  return files;
}

bool SharesFrozenFiles(const Job& job, const v1::Manifest& manifest) {
  return job.frozen_files && std::ranges::equal(*job.frozen_files, FrozenFilesOf(manifest), {},
                                                &v1::SnapshotFile::name, &v1::SnapshotFile::name);
}

Task ReadAndVerify(Job& job, std::string name, absl::StatusOr<v1::Manifest>& manifest) {
  CO_RETURN_IF_ERROR(CheckSnapshotExists(job, name));
  Task read = job.cluster.OnDisk<absl::StatusOr<v1::Manifest>>(
      [job_name = job.name, name](const Store& store) { return store.Read(job_name, name); },
      manifest);
  // A slow disk must not hold up a live job for ever, but an offline one has nothing better to do.
  const bool is_live = job.presence == Presence::kLoaded;
  co_await Until([&] { return read.Poll() || (is_live && !job.cluster.CheckDiskAnswers().ok()); });
  CO_RETURN_IF_ERROR(read.Poll() ? read.result() : job.cluster.CheckDiskAnswers());

  v1::Command command = job.NewCommand();
  command.mutable_verify()->set_job(job.name);
  *command.mutable_verify()->mutable_files() = manifest->files();
  command.mutable_verify()->set_shard_count(job.cluster.size);
  Round round(job.cluster, job.name, std::vector(job.cluster.size, command));
  co_await Until([&] { return round.done() || (is_live && !round.CheckPace().ok()); });
  // The damaged file may be a shared one, which the next snapshot must not inherit.
  if (absl::IsDataLoss(round.status()) && SharesFrozenFiles(job, *manifest)) {
    job.frozen_files.reset();
  }
  co_return round.done() ? round.status() : round.CheckPace();
}

// Between BeginChange and EndChange.
Task LoadSnapshot(Job& job, const v1::Manifest& manifest, bool weights_only) {
  v1::Command command = job.NewCommand();
  command.mutable_load()->set_job(job.name);
  *command.mutable_load()->mutable_files() = manifest.files();
  command.mutable_load()->set_weights_only(weights_only);
  CO_RETURN_IF_ERROR(co_await job.cluster.Ask(job.name, command));
  if (weights_only) {
    *job.state.mutable_buffers() = manifest.state().buffers();
    job.view.set_unsaved_write(true);
    co_return absl::OkStatus();
  }
  Task set_head =
      job.cluster.OnDisk([job_name = job.name, name = manifest.info().name()](const Store& store) {
        return store.SetHead(job_name, name);
      });
  CO_RETURN_IF_ERROR(co_await set_head);
  job.state = manifest.state();
  job.view.clear_damage();
  job.current_snapshots.insert(manifest.info().name());
  AdoptHead(job, manifest);
  RestartSchedule(job);
  job.Record();
  co_return absl::OkStatus();
}

}  // namespace

const v1::SnapshotInfo* FindSnapshot(const Job& job, const std::string& name) {
  for (const v1::SnapshotInfo& info : job.snapshots.snapshots()) {
    if (info.name() == name) return &info;
  }
  return nullptr;
}

void AdoptHead(Job& job, const v1::Manifest& manifest) {
  job.snapshots.set_head(manifest.info().name());
  job.frozen_files = FrozenFilesOf(manifest);
  job.view.set_unsaved_write(false);
}

void RestartSchedule(Job& job) {
  job.scheduled_from_step = job.state.step();
  job.scheduled_from = job.cluster.uptime();
}

Task AwaitArchive(Job& job) {
  co_await Until([&] { return job.archive.idle() || !job.cluster.CheckDiskAnswers().ok(); });
  co_return job.archive.idle() ? absl::OkStatus() : job.cluster.CheckDiskAnswers();
}

Task VerifySnapshot(Job& job, std::string name, v1::SnapshotInfo& info) {
  // It may be the one that is being written.
  if (const std::shared_ptr<Save> save = job.save; save && save->info.name() == name) {
    co_await Until([&] { return save->outcome.has_value(); });
  }
  if (name.empty()) name = job.snapshots.head();
  absl::StatusOr<v1::Manifest> manifest;
  Task verify = ReadAndVerify(job, name, manifest);
  const absl::Status status = co_await verify;
  if (!status.ok()) {
    // A file that was deleted meanwhile is no damage.
    (co_await AwaitArchive(job)).IgnoreError();
    CO_RETURN_IF_ERROR(CheckSnapshotExists(job, name));
    co_return status;
  }
  info = manifest->info();
  co_return absl::OkStatus();
}

Task RestoreSnapshot(Job& job, std::string name, bool weights_only, v1::SnapshotInfo& info) {
  CO_RETURN_IF_ERROR(co_await AwaitArchive(job));
  if (name.empty()) name = job.snapshots.head();
  CO_RETURN_IF_ERROR(CheckSnapshotExists(job, name));
  if (weights_only) CO_RETURN_IF_ERROR(job.CheckUsable());
  info = *FindSnapshot(job, name);
  if (info.weights_only() && !weights_only) {
    co_return FailedPrecondition("snapshot ", Quoted(name),
                                 " has no optimizer state; restore it with weights_only=True, or "
                                 "--weights-only");
  }
  Change change;
  change.model = "snapshot " + name;
  if (!weights_only) change.optimizer = change.model;
  if (change.Repeats(job.last_change) && (weights_only || name == job.snapshots.head())) {
    co_return absl::OkStatus();
  }
  absl::StatusOr<v1::Manifest> manifest;
  Task verify = ReadAndVerify(job, name, manifest);
  CO_RETURN_IF_ERROR(co_await verify);
  if (job.presence == Presence::kOffline) {
    Task allocate = job.Allocate(manifest->spec());
    CO_RETURN_IF_ERROR(co_await allocate);
    job.presence = Presence::kLoaded;
  }
  CO_RETURN_IF_ERROR(CompareSpecs(job.spec, manifest->spec(), "the snapshot", Match::kAll));

  const Change result = change.After(job.last_change);
  const bool keeps_frozen_files = weights_only && SharesFrozenFiles(job, *manifest);
  Task begin = job.BeginChange("snapshot " + Quoted(name) + " was restored");
  CO_RETURN_IF_ERROR(co_await begin);
  const absl::Status status = co_await LoadSnapshot(job, *manifest, weights_only);
  if (status.ok()) {
    job.last_change = result;
    if (keeps_frozen_files) job.frozen_files = FrozenFilesOf(*manifest);
    job.Log(Severity::kInfo, absl::StrCat("restored ", weights_only ? "the weights of " : "",
                                          "snapshot ", Quoted(name), ", of step ", info.step()));
  } else {
    job.MarkDamaged(absl::StrCat("a restore failed (", status.message(), ")"));
  }
  CO_RETURN_IF_ERROR(co_await job.EndChange());
  co_return status;
}

Task DeleteSnapshot(Job& job, std::string name) {
  CO_RETURN_IF_ERROR(CheckSnapshotExists(job, name));
  if (name == job.snapshots.head()) {
    co_return FailedPrecondition("snapshot ", Quoted(name), " is the head of job ",
                                 Quoted(job.name),
                                 "; take or restore another first, or delete the job");
  }
  Task remove = job.cluster.OnDisk(
      [job_name = job.name, name](const Store& store) { return store.Delete(job_name, name); });
  CO_RETURN_IF_ERROR(co_await remove);
  auto& list = *job.snapshots.mutable_snapshots();
  list.erase(std::find_if(list.begin(), list.end(),
                          [&](const v1::SnapshotInfo& info) { return info.name() == name; }));
  job.current_snapshots.erase(name);
  job.Record();
  co_return absl::OkStatus();
}

Task DeleteJob(Job& job) {
  CO_RETURN_IF_ERROR(co_await AwaitArchive(job));
  CO_RETURN_IF_ERROR(job.CheckExists());
  for (const auto& entry : job.trainers) {
    if (!entry.second.attached) continue;
    co_return FailedPrecondition("job ", Quoted(job.name), " is in use by ",
                                 Quoted(entry.second.status.label()));
  }
  Task remove =
      job.cluster.OnDisk([name = job.name](const Store& store) { return store.DeleteJob(name); });
  CO_RETURN_IF_ERROR(co_await remove);
  CO_RETURN_IF_ERROR(co_await job.Deallocate());
  job.Forget();
  job.Log(Severity::kInfo, "deleted");
  co_return absl::OkStatus();
}

Task Revive(Job& job) {
  const std::uint64_t reached = job.state.step();
  v1::SnapshotInfo info;
  Task restore = RestoreSnapshot(job, "", /*weights_only=*/false, info);
  const absl::Status status = co_await restore;
  if (!status.ok()) {
    job.offline_reason = std::string(status.message());
    job.Log(Severity::kError, "cannot be loaded: " + job.offline_reason);
  } else if (reached > info.step()) {
    job.Log(Severity::kWarning,
            absl::StrCat("rolled back from step ", reached, " to step ", info.step()));
  }
  co_return status;
}

}  // namespace paramd::server
