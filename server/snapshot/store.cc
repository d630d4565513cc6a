#include "server/snapshot/store.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "core/file.h"
#include "core/snapshot/buffers.h"
#include "core/snapshot/layout.h"
#include "core/snapshot/manifest.h"
#include "core/snapshot/pool.h"
#include "core/status.h"
#include "core/text.h"
#include "server/log.h"

namespace paramd::snapshot {
namespace {

namespace fs = std::filesystem;

constexpr const char* kIdFile = "id";
constexpr std::size_t kIdDigits = 16;
constexpr std::size_t kMaxIdFileBytes = 64 * kKiB;

absl::StatusOr<fs::path> ExistingManifest(const JobPaths& paths, const std::string& job,
                                          const std::string& name) {
  ASSIGN_OR_RETURN(fs::path path, paths.Manifest(name));
  ASSIGN_OR_RETURN(const bool exists, Exists(path));
  if (!exists) return NotFound("job ", Quoted(job), " has no snapshot ", Quoted(name));
  return path;
}

absl::StatusOr<std::vector<std::string>> ListSnapshots(const JobPaths& paths) {
  ASSIGN_OR_RETURN(const std::vector<std::string> entries, ListDirectory(paths.manifests()));
  std::vector<std::string> names;
  for (const std::string& entry : entries) {
    if (std::optional<std::string> name = SnapshotOfManifest(entry)) names.push_back(*name);
  }
  return names;
}

absl::StatusOr<StoredJob> ScanJob(const JobPaths& paths, const std::string& name) {
  StoredJob job{.name = name};
  const absl::StatusOr<std::string> head = ReadHead(paths);
  job.head = head.value_or("");
  job.head_status = head.status();
  ASSIGN_OR_RETURN(const std::vector<std::string> snapshots, ListSnapshots(paths));
  for (const std::string& snapshot : snapshots) {
    const absl::StatusOr<ManifestFile> file = ReadManifest(paths, name, snapshot);
    job.snapshots.push_back(file.ok() ? file->manifest.info() : v1::SnapshotInfo());
    job.snapshots.back().set_name(snapshot);
  }
  std::ranges::stable_sort(job.snapshots, {}, [](const v1::SnapshotInfo& info) {
    return std::pair(info.created_unix_ms(), info.step());
  });
  return job;
}

// Removes what a crash left of atomic writes and deletions.
absl::Status RemoveTemporaries(const fs::path& directory) {
  ASSIGN_OR_RETURN(const std::vector<std::string> entries, ListDirectory(directory));
  for (const std::string& entry : entries) {
    if (entry.starts_with(kTemporaryPrefix)) RETURN_IF_ERROR(Remove(directory / entry));
  }
  return absl::OkStatus();
}

// A process that was killed between a change and its sync leaves entries that its successor can
// see, but that a power cut would take back. This makes them durable before anything rests on them.
absl::Status SyncEntries(const JobPaths& paths) {
  for (const fs::path& path : {paths.manifests(), paths.directory(), ParentOf(paths.directory())}) {
    const absl::Status status = SyncDirectory(path);
    if (!absl::IsNotFound(status)) RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

// Takes back a commit that failed, unless it may have got as far as the head.
void Withdraw(const JobPaths& paths, const std::string& name, const fs::path& manifest,
              const std::optional<fs::path>& buffers) {
  if (ReadHead(paths).value_or(name) == name) return;
  if (!Remove(manifest).ok() || !SyncDirectory(paths.manifests()).ok()) return;
  if (buffers) Remove(*buffers).IgnoreError();
}

}  // namespace

absl::StatusOr<std::string> ReadDirectoryId(const fs::path& root) {
  const fs::path path = root / kIdFile;
  ASSIGN_OR_RETURN(std::string id, ReadFile(path, kMaxIdFileBytes));
  absl::StripAsciiWhitespace(&id);
  if (id.size() != kIdDigits || id.find_first_not_of("0123456789abcdef") != std::string::npos) {
    return DataLoss(Printable(path), " is damaged: remove it, and shard 0 makes another");
  }
  return id;
}

absl::StatusOr<Store> Store::Open(const fs::path& root) {
  RETURN_IF_ERROR(CreateDirectories(root));
  RETURN_IF_ERROR(CreateDirectories(JobsDirectory(root)));
  ASSIGN_OR_RETURN(const bool has_id, Exists(root / kIdFile));
  if (!has_id) RETURN_IF_ERROR(WriteFileAtomically(root / kIdFile, RandomHex() + "\n"));
  ASSIGN_OR_RETURN(std::string id, ReadDirectoryId(root));
  RETURN_IF_ERROR(SyncDirectory(JobsDirectory(root)));   // A deletion may have stopped short of it.
  RemoveTemporaries(JobsDirectory(root)).IgnoreError();  // They only take up space.
  return Store(root, std::move(id));
}

absl::StatusOr<std::vector<StoredJob>> Store::Scan() const {
  ASSIGN_OR_RETURN(const std::vector<std::string> entries, ListDirectory(JobsDirectory(root_)));
  std::vector<StoredJob> jobs;
  for (const std::string& entry : entries) {
    const std::optional<std::string> name = UnescapeName(entry);
    if (!name) continue;
    ASSIGN_OR_RETURN(const JobPaths paths, JobPaths::Of(root_, *name));
    ASSIGN_OR_RETURN(const bool has_pool, Exists(paths.pool()));
    ASSIGN_OR_RETURN(const bool has_manifests, Exists(paths.manifests()));
    if (!has_pool && !has_manifests) continue;
    ASSIGN_OR_RETURN(jobs.emplace_back(), ScanJob(paths, *name));
  }
  return jobs;
}

absl::StatusOr<v1::SnapshotInfo> Store::Commit(v1::Manifest manifest) const {
  const std::string name = manifest.info().name();
  ASSIGN_OR_RETURN(const JobPaths paths, JobPaths::Of(root_, manifest.job()));
  ASSIGN_OR_RETURN(const fs::path path, paths.Manifest(name));
  ASSIGN_OR_RETURN(const bool taken, Exists(path));
  if (taken) {
    return AlreadyExists("job ", Quoted(manifest.job()), " already has a snapshot ", Quoted(name));
  }
  for (const v1::SnapshotFile& file : manifest.files()) {
    RETURN_IF_ERROR(OpenPoolFile(paths, file).status());
  }
  RETURN_IF_ERROR(CreateDirectories(paths.manifests()));
  RETURN_IF_ERROR(SyncEntries(paths));

  std::optional<fs::path> buffers_path;
  absl::Cleanup withdraw = [&] { Withdraw(paths, name, path, buffers_path); };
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
  RETURN_IF_ERROR(WriteFileAtomically(path, text));
  if (!manifest.info().weights_only()) {
    RETURN_IF_ERROR(WriteFileAtomically(paths.head(), EncodeHead(name)));
  }
  std::move(withdraw).Cancel();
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

absl::Status Store::SetHead(const std::string& job, const std::string& name) const {
  ASSIGN_OR_RETURN(const JobPaths paths, JobPaths::Of(root_, job));
  RETURN_IF_ERROR(ExistingManifest(paths, job, name).status());
  return WriteFileAtomically(paths.head(), EncodeHead(name));
}

absl::Status Store::Delete(const std::string& job, const std::string& name) const {
  ASSIGN_OR_RETURN(const JobPaths paths, JobPaths::Of(root_, job));
  ASSIGN_OR_RETURN(const fs::path path, ExistingManifest(paths, job, name));
  if (ReadHead(paths).value_or("") == name) {
    return FailedPrecondition("snapshot ", Quoted(name), " is the head of job ", Quoted(job));
  }
  RETURN_IF_ERROR(Remove(path));
  return Sweep(job);
}

absl::Status Store::Sweep(const std::string& job) const {
  ASSIGN_OR_RETURN(const JobPaths paths, JobPaths::Of(root_, job));
  RETURN_IF_ERROR(SyncEntries(paths));
  ASSIGN_OR_RETURN(const std::vector<std::string> snapshots, ListSnapshots(paths));
  absl::flat_hash_set<std::string> named;
  for (const std::string& snapshot : snapshots) {
    const absl::StatusOr<ManifestFile> stored = ReadManifest(paths, job, snapshot);
    if (!stored.ok()) {  // It may need any of the files.
      server::Log(
          {server::Severity::kWarning,
           absl::StrCat("job ", Quoted(job), ": no disk space is freed until snapshot ",
                        Quoted(snapshot), " is repaired or deleted: ", stored.status().message()),
           job});
      return absl::OkStatus();
    }
    for (const v1::SnapshotFile& file : stored->manifest.files()) named.insert(file.name());
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> entries, ListDirectory(paths.pool()));
  for (const std::string& entry : entries) {
    if (IsPoolFileName(entry) && !named.contains(entry)) {
      RETURN_IF_ERROR(Remove(paths.pool() / entry));
    }
  }
  RETURN_IF_ERROR(RemoveTemporaries(paths.manifests()));
  return RemoveTemporaries(paths.directory());
}

absl::Status Store::DeleteJob(const std::string& job) const {
  ASSIGN_OR_RETURN(const JobPaths paths, JobPaths::Of(root_, job));
  ASSIGN_OR_RETURN(const bool exists, Exists(paths.directory()));
  if (!exists) return absl::OkStatus();
  // The rename is the deletion, so a crash cannot leave half a job.
  const fs::path doomed = JobsDirectory(root_) / (kTemporaryPrefix + RandomHex());
  RETURN_IF_ERROR(Rename(paths.directory(), doomed));
  RETURN_IF_ERROR(SyncDirectory(JobsDirectory(root_)));
  return Remove(doomed);
}

}  // namespace paramd::snapshot
