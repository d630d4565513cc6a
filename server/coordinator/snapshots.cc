#include "server/coordinator/snapshots.h"

#include <algorithm>

#include "core/job_files.h"
#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/frozen_files.h"
#include "server/coordinator/loading.h"
#include "server/coordinator/recording.h"
#include "server/coordinator/saving.h"

namespace paramd::server {
namespace {

using Presence = Job::Presence;
using snapshot::Store;

bool SharesFrozenFiles(const Job& job, const v1::Manifest& manifest) {
  return job.frozen_files && std::ranges::equal(*job.frozen_files, FrozenFilesOf(manifest), {},
                                                &v1::SnapshotFile::name, &v1::SnapshotFile::name);
}

Task ReadManifest(Job& job, std::string name, absl::StatusOr<v1::Manifest>& manifest) {
  Task read = job.cluster.OnDisk<absl::StatusOr<v1::Manifest>>(
      job.name,
      [job_name = job.name, name](const Store& store) { return store.Read(job_name, name); },
      manifest);
  // A slow disk must not block a loaded job for ever, but an offline job can only wait.
  const bool is_live = job.presence == Presence::kLoaded;
  const auto disk = [&] { return job.cluster.CheckDiskAnswers(job.name); };
  co_await Until([&] { return read.Poll() || (is_live && !disk().ok()); });
  co_return read.Poll() ? read.result() : disk();
}

Task VerifyFilesOf(Job& job, const v1::Manifest& manifest) {
  Task verify = VerifyFiles(job, {manifest.files().begin(), manifest.files().end()});
  const absl::Status status = co_await verify;
  // The damaged file may be a shared one, which the next snapshot must not inherit.
  if (absl::IsDataLoss(status) && SharesFrozenFiles(job, manifest)) DistrustFrozenFiles(job);
  co_return status;
}

Task MoveHead(Job& job, std::string name) {
  Task set = job.cluster.OnDisk(job.name, [job_name = job.name, name](const Store& store) {
    return store.SetHead(job_name, name);
  });
  const absl::Status status = co_await set;
  // Loading the head must work on a disk that takes no writes.
  if (job.presence == Presence::kOffline && name == job.snapshots.head())
    co_return absl::OkStatus();
  if (!status.ok()) {
    const absl::Status listed = co_await ListAgain(job);
    const v1::SnapshotInfo* const info = FindSnapshot(job, name);
    if ((IsOutage(status) || !listed.ok()) && info != nullptr) job.doubtful_heads.push_back(*info);
    co_return status;
  }
  job.snapshots.set_head(name);
  co_return absl::OkStatus();
}

bool HasGrownSince(const Job& job, const v1::Manifest& manifest) {
  return !CompareSpecs(manifest.spec(), job.spec, "", Match::kAll).ok();
}

// Must run between BeginChange and EndChange.
Task LoadSnapshot(Job& job, const v1::Manifest& manifest, bool weights_only) {
  v1::Command command = job.NewCommand();
  command.mutable_load()->set_job(job.name);
  *command.mutable_load()->mutable_files() = manifest.files();
  command.mutable_load()->set_weights_only(weights_only);
  *command.mutable_load()->mutable_state_bytes() = manifest.state().state_bytes();
  const bool has_grown = HasGrownSince(job, manifest);
  if (has_grown) *command.mutable_load()->mutable_saved_spec() = manifest.spec();
  Task load = job.cluster.Ask(job.name, job.copies.ToPrimaries(command));
  CO_RETURN_IF_ERROR(co_await load);
  if (weights_only) {
    *job.state.mutable_buffers() = manifest.state().buffers();
    job.view.set_unsaved_write(true);
    co_return absl::OkStatus();
  }
  // The tensors that the snapshot lacks keep their values, if they have any.
  const std::uint32_t added = job.spec.tensors_size() - manifest.spec().tensors_size();
  const std::uint32_t blank =
      job.presence == Presence::kOffline ? added : std::min(added, job.state.blank_tensors());
  job.state = manifest.state();
  job.state.mutable_tensor_steps()->Resize(job.spec.tensors_size(), 0);
  job.state.set_blank_tensors(job.state.blank_tensors() > 0 ? job.state.blank_tensors() + added
                                                            : blank);
  job.view.clear_damage();
  AdoptHead(job, manifest);
  if (has_grown) {
    job.frozen_files.reset();
  } else {
    job.current_snapshots.insert(manifest.info().name());
  }
  job.frozen_read_at = job.cluster.uptime();
  RestartSchedule(job);
  job.UpdateCatalog();
  co_return absl::OkStatus();
}

// Loads a snapshot into the memory that the job has. Everything that the disk can refuse happens
// before the memory changes, except for reading the files, which were just verified.
Task Overwrite(Job& job, const v1::Manifest& manifest, bool weights_only) {
  const std::string& name = manifest.info().name();
  CO_RETURN_IF_ERROR(co_await VerifyFilesOf(job, manifest));
  CO_RETURN_IF_ERROR(CompareSpecs(job.spec, manifest.spec(), "the snapshot", Match::kAll));
  const auto name_of = [](const v1::TensorSpec& tensor) { return tensor.name(); };
  const auto saved = manifest.spec().tensors().begin();
  const int count = ModelTensorCount(manifest.spec());
  if (!std::ranges::equal(saved, saved + count, job.spec.tensors().begin(),
                          job.spec.tensors().begin() + count, {}, name_of, name_of)) {
    co_return FailedPrecondition("the snapshot's tensors were added in another order");
  }
  const std::string old_head = job.snapshots.head();
  if (!weights_only) {
    // A restore has happened once its head is set. With a record that names no head but the present
    // one, a new coordinator can tell that.
    std::erase_if(job.doubtful_heads, [&](const auto& each) { return each.name() == name; });
    if (job.presence == Presence::kLoaded) CO_RETURN_IF_ERROR(co_await RecordAnew(job));
    Task move = MoveHead(job, name);
    CO_RETURN_IF_ERROR(co_await move);
  }
  const bool keeps_frozen_files =
      weights_only && SharesFrozenFiles(job, manifest) && !HasGrownSince(job, manifest);
  Task begin = job.BeginChange("snapshot " + Quoted(name) + " was restored");
  CO_RETURN_IF_ERROR(co_await begin);
  const absl::Status status = co_await LoadSnapshot(job, manifest, weights_only);
  if (status.ok()) {
    job.presence = Presence::kLoaded;
    job.unloaded = false;
    if (keeps_frozen_files) job.frozen_files = FrozenFilesOf(manifest);
    job.Log(Severity::kInfo,
            absl::StrCat("restored ", weights_only ? "the weights of " : "", "snapshot ",
                         Quoted(name), ", of step ", manifest.info().step()));
  } else {
    if (!old_head.empty()) {
      Task move_back = MoveHead(job, old_head);
      (co_await move_back).IgnoreError();
    }
    if (job.presence == Presence::kOffline) co_return status;
    job.MarkDamaged(absl::StrCat("a restore failed (", status.message(), ")"));
  }
  CO_RETURN_IF_ERROR(co_await job.EndChange());
  // A rollback must not undo the growth.
  if (status.ok() && !weights_only && HasGrownSince(job, manifest)) {
    (co_await SaveAutomatically(job)).IgnoreError();
  }
  co_return status;
}

// Loads an offline job, which stays offline on failure. Memory is reserved first, so that the files
// of a job that does not fit are never read.
Task AllocateAndLoad(Job& job, const v1::Manifest& manifest, const v1::JobSpec& spec) {
  if (job.suspended) CO_RETURN_IF_ERROR(co_await GiveUpMemory(job));
  job.spec = spec;
  // The job's status shows this step even if the load fails.
  job.state.set_step(std::max(job.state.step(), manifest.info().step()));
  Task allocate = AllocateMakingRoom(job, spec);
  CO_RETURN_IF_ERROR(co_await allocate);
  const absl::Status status = co_await Overwrite(job, manifest, /*weights_only=*/false);
  if (!status.ok()) CO_RETURN_IF_ERROR(co_await job.Deallocate());
  co_return status;
}

}  // namespace

v1::SnapshotList IndexOf(const snapshot::StoredJob& stored) {
  v1::SnapshotList list;
  list.mutable_snapshots()->Add(stored.snapshots.begin(), stored.snapshots.end());
  list.set_head(stored.head);
  if (!stored.head.empty() || !stored.head_status.ok()) return list;
  // A crash can come between a job's first manifest and its first head.
  for (const v1::SnapshotInfo& info : stored.snapshots) {
    if (list.head().empty() || !info.weights_only()) list.set_head(info.name());
  }
  return list;
}

Task ListAgain(Job& job) {
  absl::StatusOr<snapshot::StoredJob> stored;
  Task scan = job.cluster.OnDisk<absl::StatusOr<snapshot::StoredJob>>(
      job.name, [name = job.name](const Store& store) { return store.ScanJob(name); }, stored);
  CO_RETURN_IF_ERROR(co_await scan);
  if (stored->snapshots.empty() || !stored->head_status.ok()) co_return stored->head_status;
  job.snapshots = IndexOf(*stored);
  job.UpdateCatalog();
  co_return absl::OkStatus();
}

Task VerifyFiles(Job& job, std::vector<v1::SnapshotFile> files) {
  v1::Command command = job.NewCommand();
  command.mutable_verify()->set_job(job.name);
  command.mutable_verify()->mutable_files()->Add(files.begin(), files.end());
  command.mutable_verify()->set_shard_count(job.cluster.size);
  const bool is_live = job.presence != Presence::kOffline;
  Round round(job.cluster, job.name, job.cluster.ToEveryShard(command));
  co_await Until([&] { return round.done() || (is_live && !round.CheckPace().ok()); });
  co_return round.done() ? round.status() : round.CheckPace();
}

const v1::SnapshotInfo* FindSnapshot(const Job& job, const std::string& name) {
  for (const v1::SnapshotInfo& info : job.snapshots.snapshots()) {
    if (info.name() == name) return &info;
  }
  return nullptr;
}

absl::Status CheckSnapshotExists(const Job& job, const std::string& name) {
  RETURN_IF_ERROR(job.CheckExists());
  if (FindSnapshot(job, name) != nullptr) return absl::OkStatus();
  if (!name.empty() && name == job.snapshots.head()) {
    return DataLoss("the manifest of its head, snapshot ", Quoted(name), ", is missing");
  }
  return NotFound("job ", Quoted(job.name), " has no snapshot",
                  name.empty() ? "" : " " + Quoted(name));
}

bool IsBeingForked(const Job& job, const std::string& name) {
  return std::ranges::any_of(job.being_forked, [&](const auto& each) {
    const std::shared_ptr<const std::string> lent = each.lock();
    return lent && (name.empty() || *lent == name);
  });
}

void AdoptHead(Job& job, const v1::Manifest& manifest) {
  job.doubtful_heads.clear();
  job.snapshots.set_head(manifest.info().name());
  job.frozen_files = FrozenFilesOf(manifest);
  job.view.set_unsaved_write(false);
}

void RestartSchedule(Job& job) {
  job.scheduled_from_step = job.state.step();
  job.scheduled_from = job.cluster.uptime();
}

Task AwaitArchive(Job& job) {
  const auto disk = [&] { return job.cluster.CheckDiskAnswers(job.name); };
  co_await Until([&] { return job.archive.idle() || !disk().ok(); });
  co_return job.archive.idle() ? absl::OkStatus() : disk();
}

Task VerifySnapshot(Job& job, std::string name, v1::SnapshotInfo& info) {
  // The snapshot may still be being written.
  if (const std::shared_ptr<Save> save = job.save; save && save->info.name() == name) {
    co_await Until([&] { return save->outcome.has_value(); });
  }
  if (name.empty()) name = job.snapshots.head();
  CO_RETURN_IF_ERROR(CheckSnapshotExists(job, name));
  absl::StatusOr<v1::Manifest> manifest;
  Task read = ReadManifest(job, name, manifest);
  absl::Status status = co_await read;
  if (status.ok()) status = co_await VerifyFilesOf(job, *manifest);
  if (!status.ok()) {
    // A snapshot that was deleted meanwhile is reported as missing, not as damaged.
    (co_await AwaitArchive(job)).IgnoreError();
    co_await Until(
        [&] { return !job.being_deleted || !job.cluster.CheckDiskAnswers(job.name).ok(); });
    CO_RETURN_IF_ERROR(CheckSnapshotExists(job, name));
    // The job counts as unsaved again, so that its next automatic snapshot is not skipped.
    if (!absl::IsDeadlineExceeded(status)) job.current_snapshots.erase(name);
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
  Task read = ReadManifest(job, name, manifest);
  CO_RETURN_IF_ERROR(co_await read);
  const Change result = change.After(job.last_change);
  Task restore = job.presence == Presence::kOffline
                     ? AllocateAndLoad(job, *manifest, manifest->spec())
                     : Overwrite(job, *manifest, weights_only);
  CO_RETURN_IF_ERROR(co_await restore);
  job.last_change = result;
  co_return absl::OkStatus();
}

Task LoadHeadAs(Job& job, const v1::JobSpec& spec) {
  absl::StatusOr<v1::Manifest> manifest;
  Task read = ReadManifest(job, job.snapshots.head(), manifest);
  CO_RETURN_IF_ERROR(co_await read);
  co_return co_await AllocateAndLoad(job, *manifest, spec);
}

Task DeleteSnapshot(Job& job, std::string name) {
  CO_RETURN_IF_ERROR(CheckSnapshotExists(job, name));
  if (name == job.snapshots.head()) {
    co_return FailedPrecondition("snapshot ", Quoted(name), " is the head of job ",
                                 Quoted(job.name),
                                 "; take or restore another first, or delete the job");
  }
  if (IsBeingForked(job, name)) {
    co_return FailedPrecondition("snapshot ", Quoted(name), " is being forked; try again later");
  }
  Task remove = job.cluster.OnDisk(job.name, [job_name = job.name, name](const Store& store) {
    return store.Delete(job_name, name);
  });
  CO_RETURN_IF_ERROR(co_await remove);
  auto& list = *job.snapshots.mutable_snapshots();
  const auto is_deleted = [&](const v1::SnapshotInfo& info) { return info.name() == name; };
  list.erase(std::remove_if(list.begin(), list.end(), is_deleted), list.end());
  job.current_snapshots.erase(name);
  job.UpdateCatalog();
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
  if (IsBeingForked(job, "")) {
    co_return FailedPrecondition("job ", Quoted(job.name), " is being forked; try again later");
  }
  // The catalog's list of snapshots is emptied first, so that a restart that finds no folder treats
  // the job as deleted.
  v1::CatalogEntry entry;
  entry.set_job(job.name);
  entry.set_step(job.state.step());
  job.cluster.effects().CatalogJob(entry);
  job.being_deleted = true;
  Task remove = job.cluster.OnDisk(
      job.name, [name = job.name](const Store& store) { return store.DeleteJob(name); });
  if (const absl::Status status = co_await remove; !status.ok()) {
    job.being_deleted = false;
    job.UpdateCatalog();
    co_return status;
  }
  CO_RETURN_IF_ERROR(co_await job.Deallocate());
  job.being_deleted = job.unloaded = false;
  job.Forget();
  job.Log(Severity::kInfo, "deleted");
  co_return absl::OkStatus();
}

}  // namespace paramd::server
