#include "server/snapshot/store.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "core/file.h"
#include "core/snapshot/buffers.h"
#include "core/snapshot/layout.h"
#include "core/snapshot/manifest.h"
#include "core/snapshot/pool.h"
#include "core/status.h"
#include "core/text.h"
#include "server/log.h"
#include "server/snapshot/manifest_index.h"

namespace paramd::snapshot {
namespace {

namespace fs = std::filesystem;

// A process that was killed between a change and its sync leaves entries that its successor can
// see, but that a power cut would take back. This makes them durable before anything rests on them.
absl::Status SyncEntries(const JobPaths& paths) {
  for (const fs::path& path : {paths.manifests(), paths.directory(), ParentOf(paths.directory())}) {
    const absl::Status status = paths.storage().SyncDirectory(path);
    if (!absl::IsNotFound(status)) RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

// Undoes a failed Commit, unless the snapshot may already be the head.
void Withdraw(const JobPaths& paths, const std::string& name, const fs::path& manifest,
              const std::optional<fs::path>& buffers) {
  if (ReadHead(paths).value_or(name) == name) return;
  const Storage& storage = paths.storage();
  if (!storage.Remove(manifest).ok() || !storage.SyncDirectory(paths.manifests()).ok()) return;
  if (buffers) storage.Remove(*buffers).IgnoreError();
}

}  // namespace

Store::Store(fs::path root, std::string id, std::shared_ptr<Ownership> ownership)
    : root_(std::move(root)),
      id_(std::move(id)),
      ownership_(std::move(ownership)),
      index_(std::make_shared<ManifestIndex>()) {}

absl::StatusOr<Store> Store::Open(const fs::path& root, std::shared_ptr<Ownership> ownership) {
  const Storage& storage = StorageOf(root);
  RETURN_IF_ERROR(storage.CreateDirectories(JobsDirectory(root), Visibility::kPrivate));
  // This covers all that it holds, whoever put it there.
  if (storage.is_file_system()) MakePrivate(JobsDirectory(root));
  ASSIGN_OR_RETURN(std::string id, ReadOrCreateDirectoryId(root));
  // A crash may have come between a job's deletion and its sync.
  RETURN_IF_ERROR(storage.SyncDirectory(JobsDirectory(root)));
  Store store(root, std::move(id), std::move(ownership));
  store.RemoveUnfinished(JobsDirectory(root)).IgnoreError();  // It only takes up space.
  return store;
}

absl::Status Store::RemoveUnfinished(const fs::path& directory) const {
  return storage().RemoveUnfinished(directory, [this] { return CheckOwned(); });
}

absl::Status Store::Replace(const fs::path& path, const std::string& content) const {
  return storage().WriteFileAtomically(path, content, [this] { return CheckOwned(); });
}

// The paths were listed before the check, so none is a file that a successor wrote.
absl::Status Store::RemoveAll(const std::vector<fs::path>& paths) const {
  if (!paths.empty()) RETURN_IF_ERROR(CheckOwned());
  for (const fs::path& path : paths) RETURN_IF_ERROR(storage().Remove(path));
  return absl::OkStatus();
}

StoredJob Store::Describe(const JobPaths& paths, const std::string& name) const {
  StoredJob job{.name = name};
  const absl::StatusOr<std::string> head = ReadHead(paths);
  job.head = head.value_or("");
  job.head_status = head.status();
  const absl::StatusOr<const ManifestIndex::Entries*> entries = index_->Refresh(paths, name);
  job.head_status.Update(entries.status());
  if (!entries.ok()) return job;
  for (const auto& [snapshot, entry] : **entries) {
    job.snapshots.emplace_back(entry.info).set_name(snapshot);
  }
  std::ranges::stable_sort(job.snapshots, {}, [](const v1::SnapshotInfo& info) {
    return std::pair(info.created_unix_ms(), info.step());
  });
  if (job.snapshots.empty()) return job;
  const ManifestIndex::Entry& newest = (*entries)->at(job.snapshots.back().name());
  job.policy = newest.policy;
  job.lasting_id = newest.lasting_id;
  return job;
}

absl::StatusOr<std::vector<StoredJob>> Store::Scan() const {
  RETURN_IF_ERROR(CheckOwned());
  ASSIGN_OR_RETURN(const std::vector<std::string> entries,
                   storage().ListDirectory(JobsDirectory(root_)));
  std::vector<StoredJob> jobs;
  for (const std::string& entry : entries) {
    const std::optional<std::string> name = UnescapeName(entry);
    if (!name) continue;
    ASSIGN_OR_RETURN(const JobPaths paths, JobPaths::Of(root_, *name));
    // A folder that cannot be examined may be a job's, and must not keep the others from loading.
    if (storage().Exists(paths.pool()).value_or(true) ||
        storage().Exists(paths.manifests()).value_or(true)) {
      jobs.push_back(Describe(paths, *name));
    }
  }
  return jobs;
}

absl::StatusOr<StoredJob> Store::ScanJob(const std::string& job) const {
  ASSIGN_OR_RETURN(const JobPaths paths, JobPaths::Of(root_, job));
  RETURN_IF_ERROR(CheckOwned());
  return Describe(paths, job);
}

absl::StatusOr<std::vector<v1::SnapshotFile>> Store::Examine(
    const std::string& job, std::vector<v1::SnapshotFile> files) const {
  ASSIGN_OR_RETURN(const JobPaths paths, JobPaths::Of(root_, job));
  for (v1::SnapshotFile& file : files) {
    ASSIGN_OR_RETURN(const auto opened, OpenPoolFile(paths, file));
    ASSIGN_OR_RETURN(const std::int64_t modified, opened->ModifiedUnixNs());
    file.set_modified_unix_ns(modified);
  }
  return files;
}

absl::StatusOr<v1::SnapshotInfo> Store::Commit(v1::Manifest manifest) const {
  const std::string name = manifest.info().name();
  ASSIGN_OR_RETURN(const JobPaths paths, JobPaths::Of(root_, manifest.job()));
  ASSIGN_OR_RETURN(const fs::path path, paths.Manifest(name));
  RETURN_IF_ERROR(CheckOwned());
  ASSIGN_OR_RETURN(const bool taken, storage().Exists(path));
  if (taken) {
    return AlreadyExists("job ", Quoted(manifest.job()), " already has a snapshot ", Quoted(name));
  }
  for (const v1::SnapshotFile& file : manifest.files()) {
    RETURN_IF_ERROR(OpenPoolFile(paths, file).status());
  }
  RETURN_IF_ERROR(storage().CreateDirectories(paths.manifests(), Visibility::kPrivate));
  RETURN_IF_ERROR(SyncEntries(paths));

  std::optional<fs::path> buffers_path;
  absl::Cleanup withdraw = [&] {
    if (CheckOwned().ok()) Withdraw(paths, name, path, buffers_path);
  };
  if (!manifest.state().buffers().empty()) {
    ASSIGN_OR_RETURN(const v1::SnapshotFile file, SaveBuffers(paths, manifest.state().buffers()));
    buffers_path = paths.pool() / file.name();
    *manifest.add_files() = file;
    manifest.mutable_state()->clear_buffers();
  }
  std::uint64_t bytes = 0;
  for (const v1::SnapshotFile& file : manifest.files()) bytes += file.bytes();
  manifest.mutable_info()->set_bytes(bytes);

  ASSIGN_OR_RETURN(const std::string text, EncodeManifest(manifest));
  RETURN_IF_ERROR(Replace(path, text));
  if (!manifest.info().weights_only()) {
    absl::Status moved = Replace(paths.head(), EncodeHead(name));
    if (IsOutage(moved)) {
      std::move(withdraw).Cancel();  // The head may yet come to name it.
      return moved;
    }
    RETURN_IF_ERROR(moved);
  }
  std::move(withdraw).Cancel();
  index_->Add(paths, manifest);
  return manifest.info();
}

absl::StatusOr<v1::Manifest> Store::Read(const std::string& job, const std::string& name) const {
  ASSIGN_OR_RETURN(const JobPaths paths, JobPaths::Of(root_, job));
  ASSIGN_OR_RETURN(ManifestFile stored, ReadManifest(paths, job, name));
  v1::Manifest manifest = std::move(stored.manifest);
  for (const v1::SnapshotFile& file : manifest.files()) {
    if (file.content() != v1::SnapshotFile::BUFFERS) continue;
    ASSIGN_OR_RETURN(*manifest.mutable_state()->mutable_buffers(), LoadBuffers(paths, file));
  }
  return manifest;
}

absl::StatusOr<v1::Manifest> Store::Fork(const std::string& job, const std::string& name,
                                         const std::string& fork, std::uint64_t lasting_id) const {
  ASSIGN_OR_RETURN(const JobPaths from, JobPaths::Of(root_, job));
  ASSIGN_OR_RETURN(const JobPaths to, JobPaths::Of(root_, fork));
  ASSIGN_OR_RETURN(ManifestFile stored, ReadManifest(from, job, name));
  ASSIGN_OR_RETURN(const StoredJob existing, ScanJob(fork));
  RETURN_IF_ERROR(existing.head_status);
  if (!existing.IsEmpty()) return AlreadyExists("job ", Quoted(fork), " has snapshots already");
  RETURN_IF_ERROR(DeleteJob(fork));  // An earlier try may have left files of the same names.

  v1::Manifest& manifest = stored.manifest;
  manifest.set_job(fork);
  manifest.mutable_state()->set_lasting_id(lasting_id);
  manifest.mutable_state()->set_is_new_fork(true);
  manifest.mutable_policy()->clear_script();
  manifest.mutable_policy()->clear_output_dir();
  absl::Cleanup withdraw = [&] { DeleteJob(fork).IgnoreError(); };
  RETURN_IF_ERROR(storage().CreateDirectories(to.pool(), Visibility::kPrivate));
  for (const v1::SnapshotFile& file : manifest.files()) RETURN_IF_ERROR(LinkOrCopy(from, to, file));
  RETURN_IF_ERROR(storage().SyncDirectory(to.pool()));
  RETURN_IF_ERROR(Commit(manifest).status());
  std::move(withdraw).Cancel();
  return std::move(manifest);
}

absl::Status Store::SetHead(const std::string& job, const std::string& name) const {
  ASSIGN_OR_RETURN(const JobPaths paths, JobPaths::Of(root_, job));
  ASSIGN_OR_RETURN(const fs::path path, paths.Manifest(name));
  RETURN_IF_ERROR(CheckOwned());
  ASSIGN_OR_RETURN(const bool exists, storage().Exists(path));
  if (!exists) return NotFound("job ", Quoted(job), " has no snapshot ", Quoted(name));
  const std::string old = ReadHead(paths).value_or("");
  if (old == name) return SyncEntries(paths);
  absl::Status status = Replace(paths.head(), EncodeHead(name));
  // If only the last sync failed, the head has moved and must be put back.
  if (!status.ok() && !old.empty() && ReadHead(paths).value_or("") == name) {
    Replace(paths.head(), EncodeHead(old)).IgnoreError();
  }
  return status;
}

absl::Status Store::Delete(const std::string& job, const std::string& name) const {
  ASSIGN_OR_RETURN(const JobPaths paths, JobPaths::Of(root_, job));
  ASSIGN_OR_RETURN(const fs::path path, paths.Manifest(name));
  if (ReadHead(paths).value_or("") == name) {
    return FailedPrecondition("snapshot ", Quoted(name), " is the head of job ", Quoted(job));
  }
  RETURN_IF_ERROR(RemoveAll({path}));
  return Sweep(job);
}

absl::Status Store::Sweep(const std::string& job) const {
  ASSIGN_OR_RETURN(const JobPaths paths, JobPaths::Of(root_, job));
  RETURN_IF_ERROR(CheckOwned());
  RETURN_IF_ERROR(SyncEntries(paths));
  ASSIGN_OR_RETURN(const ManifestIndex::Entries* manifests, index_->Refresh(paths, job));
  const auto keep_all = [&](const std::string& snapshot, const absl::Status& why) {
    server::Log({server::Severity::kWarning,
                 absl::StrCat("job ", Quoted(job), ": no disk space is freed until snapshot ",
                              Quoted(snapshot), " is repaired or deleted: ", why.message()),
                 job});
    return absl::OkStatus();
  };
  // A manifest that cannot be read may need any of the files.
  if (const std::string head = ReadHead(paths).value_or("");
      !head.empty() && !manifests->contains(head)) {
    return keep_all(head, NotFound("its manifest is missing"));
  }
  absl::flat_hash_set<absl::string_view> named;
  for (const auto& [snapshot, entry] : *manifests) {
    if (!entry.status.ok()) return keep_all(snapshot, entry.status);
    named.insert(entry.files.begin(), entry.files.end());
  }
  std::vector<fs::path> unused;
  ASSIGN_OR_RETURN(const std::vector<std::string> entries, storage().ListDirectory(paths.pool()));
  for (const std::string& entry : entries) {
    if (IsPoolFileName(entry) && !named.contains(entry)) unused.push_back(paths.pool() / entry);
  }
  RETURN_IF_ERROR(RemoveAll(unused));
  RETURN_IF_ERROR(RemoveUnfinished(paths.manifests()));
  return RemoveUnfinished(paths.directory());
}

absl::Status Store::DeleteJob(const std::string& job) const {
  ASSIGN_OR_RETURN(const JobPaths paths, JobPaths::Of(root_, job));
  index_->Forget(job);
  RETURN_IF_ERROR(CheckOwned());
  ASSIGN_OR_RETURN(const bool exists, storage().Exists(paths.directory()));
  if (!exists) return absl::OkStatus();
  if (!storage().is_file_system()) {
    // Until the head goes last, it keeps what is left of the job from being loaded.
    RETURN_IF_ERROR(Replace(paths.head(), kHeadOfDeletedJob));
    RETURN_IF_ERROR(RemoveUnfinished(paths.directory()));
    return RemoveAll({paths.manifests(), paths.pool(), paths.directory()});
  }
  // The rename is the deletion, so a crash cannot leave half a job.
  const fs::path doomed = JobsDirectory(root_) / (kTemporaryPrefix + RandomHex());
  RETURN_IF_ERROR(Rename(paths.directory(), doomed));
  if (absl::Status synced = SyncDirectory(JobsDirectory(root_)); !synced.ok()) {
    Rename(doomed, paths.directory()).IgnoreError();
    return synced;
  }
  if (const absl::Status removed = Remove(doomed); !removed.ok()) {
    server::Log({server::Severity::kWarning,
                 absl::StrCat(removed.message(), "; the next start tries again"), job});
  }
  return absl::OkStatus();
}

}  // namespace paramd::snapshot
