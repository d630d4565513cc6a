#include "server/coordinator/snapshots.h"

#include <algorithm>

#include "core/status.h"
#include "core/text.h"

namespace paramd::server {
namespace {

using Presence = Job::Presence;
using snapshot::Store;

const v1::SnapshotInfo* FindSnapshot(const Job& job, const std::string& name) {
  for (const v1::SnapshotInfo& info : job.snapshots.snapshots()) {
    if (info.name() == name) return &info;
  }
  return nullptr;
}

absl::Status CheckSnapshotExists(const Job& job, const std::string& name) {
  RETURN_IF_ERROR(job.CheckExists());
  if (FindSnapshot(job, name) != nullptr) return absl::OkStatus();
  return NotFound("job ", Quoted(job.name), " has no snapshot",
                  name.empty() ? "" : " " + Quoted(name));
}

Task Remove(Job& job, std::string name) {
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

// Notes that the present state is the snapshot that `manifest` describes, and that it is the head.
void AdoptHead(Job& job, const v1::Manifest& manifest) {
  job.snapshots.set_head(manifest.info().name());
  job.current_snapshots.insert(manifest.info().name());
  auto& frozen = job.frozen_files.emplace();
  for (const v1::SnapshotFile& file : manifest.files()) {
    if (file.content() == v1::SnapshotFile::FROZEN) frozen.push_back(file);
  }
  job.Record();
}

Task WriteSnapshot(Job& job, v1::SnapshotInfo& info) {
  v1::Command command = job.NewCommand();
  command.mutable_save()->set_job(job.name);
  command.mutable_save()->set_frozen(!job.frozen_files);
  Answers answers;
  CO_RETURN_IF_ERROR(co_await job.cluster.Ask(command, &answers));

  v1::Manifest manifest;
  manifest.set_job(job.name);
  *manifest.mutable_info() = info;
  *manifest.mutable_spec() = job.spec;
  *manifest.mutable_state() = job.state;
  for (const auto& answer : answers) manifest.mutable_files()->MergeFrom(answer.files());
  if (job.frozen_files)
    manifest.mutable_files()->Add(job.frozen_files->begin(), job.frozen_files->end());
  absl::StatusOr<v1::SnapshotInfo> committed;
  Task commit = job.cluster.OnDisk<absl::StatusOr<v1::SnapshotInfo>>(
      [manifest](const Store& store) { return store.Commit(manifest); }, committed);
  CO_RETURN_IF_ERROR(co_await commit);
  *job.snapshots.add_snapshots() = info = *committed;
  AdoptHead(job, manifest);
  co_return absl::OkStatus();
}

Task ReadAndVerify(Job& job, std::string name, absl::StatusOr<v1::Manifest>& manifest) {
  CO_RETURN_IF_ERROR(CheckSnapshotExists(job, name));
  Task read = job.cluster.OnDisk<absl::StatusOr<v1::Manifest>>(
      [job_name = job.name, name](const Store& store) { return store.Read(job_name, name); },
      manifest);
  CO_RETURN_IF_ERROR(co_await read);
  v1::Command command = job.NewCommand();
  command.mutable_verify()->set_job(job.name);
  *command.mutable_verify()->mutable_files() = manifest->files();
  command.mutable_verify()->set_shard_count(job.cluster.size());
  co_return co_await job.cluster.Ask(command);
}

// Between BeginChange and EndChange.
Task LoadSnapshot(Job& job, const v1::Manifest& manifest, bool weights_only) {
  v1::Command command = job.NewCommand();
  command.mutable_load()->set_job(job.name);
  *command.mutable_load()->mutable_files() = manifest.files();
  command.mutable_load()->set_weights_only(weights_only);
  CO_RETURN_IF_ERROR(co_await job.cluster.Ask(command));
  if (weights_only) {
    *job.state.mutable_buffers() = manifest.state().buffers();
    co_return absl::OkStatus();
  }
  Task set_head =
      job.cluster.OnDisk([job_name = job.name, name = manifest.info().name()](const Store& store) {
        return store.SetHead(job_name, name);
      });
  CO_RETURN_IF_ERROR(co_await set_head);
  job.state = manifest.state();
  job.committed_attempt = 0;
  job.view.clear_damage();
  AdoptHead(job, manifest);
  co_return absl::OkStatus();
}

}  // namespace

std::string DefaultSnapshotName(const Job& job) { return absl::StrCat("step-", job.state.step()); }

absl::Status CheckSnapshotName(const Job& job, const std::string& name) {
  RETURN_IF_ERROR(ValidateName("snapshot", name));
  const v1::SnapshotInfo* taken = FindSnapshot(job, name);
  if (taken == nullptr || job.current_snapshots.contains(name)) return absl::OkStatus();
  return AlreadyExists("job ", Quoted(job.name), " already has a snapshot ", Quoted(name),
                       ", of step ", taken->step(), "; delete it or choose another name");
}

Task CreateSnapshot(Job& job, std::string name, bool automatic, v1::SnapshotInfo& info) {
  CO_RETURN_IF_ERROR(job.CheckUsable());
  if (name.empty()) name = DefaultSnapshotName(job);
  CO_RETURN_IF_ERROR(CheckSnapshotName(job, name));
  if (const v1::SnapshotInfo* same = FindSnapshot(job, name)) {
    info = *same;
    co_return absl::OkStatus();
  }
  info.set_name(name);
  info.set_step(job.state.step());
  info.set_created_unix_ms(
      std::chrono::floor<std::chrono::milliseconds>(job.cluster.now.time_since_epoch()).count());
  info.set_automatic(automatic);
  const absl::Status status = co_await WriteSnapshot(job, info);
  if (!status.ok()) {
    Task sweep =
        job.cluster.OnDisk([name = job.name](const Store& store) { return store.Sweep(name); });
    (co_await sweep).IgnoreError();  // The next sweep tries again.
    co_return Annotate(status, "snapshot " + Quoted(name) + " failed");
  }
  job.snapshot_error.clear();
  job.Log(Severity::kInfo, absl::StrCat("saved step ", info.step(), " as snapshot ", Quoted(name),
                                        " (", FormatBytes(info.bytes()), ")"));
  const v1::SnapshotList before = job.snapshots;
  for (const v1::SnapshotInfo& old : before.snapshots()) {
    if (!old.automatic() || old.name() == name) continue;
    Task remove = Remove(job, old.name());
    const absl::Status removed = co_await remove;
    if (!removed.ok()) job.Log(Severity::kWarning, std::string(removed.message()));
  }
  co_return absl::OkStatus();
}

Task VerifySnapshot(Job& job, std::string name, v1::SnapshotInfo& info) {
  absl::StatusOr<v1::Manifest> manifest;
  Task verify = ReadAndVerify(job, name.empty() ? job.snapshots.head() : name, manifest);
  CO_RETURN_IF_ERROR(co_await verify);
  info = manifest->info();
  co_return absl::OkStatus();
}

Task RestoreSnapshot(Job& job, std::string name, bool weights_only, v1::SnapshotInfo& info) {
  if (name.empty()) name = job.snapshots.head();
  CO_RETURN_IF_ERROR(CheckSnapshotExists(job, name));
  if (weights_only) CO_RETURN_IF_ERROR(job.CheckUsable());
  info = *FindSnapshot(job, name);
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
  Task begin = job.BeginChange("snapshot " + Quoted(name) + " was restored");
  CO_RETURN_IF_ERROR(co_await begin);
  const absl::Status status = co_await LoadSnapshot(job, *manifest, weights_only);
  if (status.ok()) {
    job.last_change = result;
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
  Task remove = Remove(job, name);
  co_return co_await remove;
}

Task DeleteJob(Job& job) {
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

Task Park(Job& job) {
  absl::Status status;
  if (job.CheckUsable().ok() && !job.current_snapshots.contains(job.snapshots.head())) {
    v1::SnapshotInfo info;
    Task save = CreateSnapshot(
        job, absl::StrCat("stop-", job.state.step(), "-epoch-", job.cluster.epoch.number()),
        /*automatic=*/true, info);
    status = co_await save;
  }
  job.parked = Annotate(status, "job " + Quoted(job.name));
  co_await Until([] { return false; });
  co_return status;
}

}  // namespace paramd::server
