#include "client/snapshot_search.h"

#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "client/run_name.h"
#include "core/snapshot/layout.h"
#include "core/snapshot/manifest.h"
#include "core/status.h"
#include "core/storage.h"
#include "core/text.h"

namespace paramd::client {
namespace {

namespace fs = std::filesystem;

// A framework's checkpoint has a record of its snapshot, and usually a portable copy.
constexpr const char* kCheckpointRecord = "paramd.json";
constexpr const char* kCheckpointCopy = "paramd";

bool IsThere(const fs::path& path) { return StorageOf(path).Exists(path).value_or(false); }

// This reports a folder that cannot be reached, which IsThere would take for absence.
absl::Status CheckReachable(const fs::path& folder) {
  ASSIGN_OR_RETURN(const bool exists, StorageOf(folder).Exists(folder));
  return exists ? absl::OkStatus() : NotFound(Printable(folder), " does not exist");
}

bool HoldsSnapshot(const fs::path& folder) {
  return IsThere(folder / kCheckpointCopy / snapshot::kPortableManifest) ||
         IsThere(folder / kCheckpointRecord);
}

std::string ListNames(std::vector<std::string> names) {
  for (std::string& name : names) name = Quoted(name);
  return names.empty() ? "none" : absl::StrJoin(names, ", ");
}

// Returns the checkpoints that `path` may stand for. DeepSpeed's `latest` names a subfolder, and
// Lightning keeps a folder beside its file.
std::vector<fs::path> CheckpointsAt(const fs::path& path) {
  if (HoldsSnapshot(path)) return {path};
  if (!StorageOf(path).is_file_system()) return {};
  if (const absl::StatusOr<std::string> latest = ReadFile(path / "latest", kKiB); latest.ok()) {
    const fs::path tagged = path / std::string(absl::StripAsciiWhitespace(*latest));
    if (HoldsSnapshot(tagged)) return {tagged};
  }
  const fs::path beside = path.native() + ".paramd";
  const fs::path parent = IsThere(beside) ? beside : path;
  std::vector<fs::path> found;
  for (const std::string& name : ListDirectory(parent).value_or(std::vector<std::string>())) {
    if (!name.starts_with('.') && HoldsSnapshot(parent / name)) found.push_back(parent / name);
  }
  return found;
}

absl::StatusOr<FoundSnapshot> OpenCopy(const fs::path& folder, const SnapshotLocation& location) {
  ASSIGN_OR_RETURN(snapshot::PortableReader reader, snapshot::PortableReader::Open(folder));
  const v1::Manifest& manifest = reader.manifest();
  if ((!location.job.empty() && location.job != manifest.job()) ||
      (!location.name.empty() && location.name != manifest.info().name())) {
    return NotFound(Printable(folder), " holds only snapshot ", Quoted(manifest.info().name()),
                    " of job ", Quoted(manifest.job()));
  }
  return FoundSnapshot{std::move(reader), folder / snapshot::kPortableManifest, std::nullopt};
}

absl::StatusOr<FoundSnapshot> OpenCheckpoint(const fs::path& folder,
                                             const SnapshotLocation& location) {
  if (!IsThere(folder / kCheckpointCopy)) {
    return NotFound(Printable(folder), " has no copy of its snapshot. Export the job and snapshot ",
                    "that its ", kCheckpointRecord, " names, with --snapshot");
  }
  ASSIGN_OR_RETURN(FoundSnapshot found, OpenCopy(folder / kCheckpointCopy, location));
  found.checkpoint = folder;
  return found;
}

// A daemon's data directory has the snapshot directory inside, unless it was given another.
std::optional<fs::path> SnapshotDirectoryAt(const fs::path& folder) {
  for (const fs::path& root : {folder, folder / "snapshots"}) {
    if (IsThere(snapshot::JobsDirectory(root))) return root;
  }
  return std::nullopt;
}

// `wanted` may also be the name of a run that trained one job.
absl::StatusOr<std::string> FindJob(const fs::path& root, const std::string& wanted) {
  ASSIGN_OR_RETURN(const std::vector<std::string> entries,
                   StorageOf(root).ListDirectory(snapshot::JobsDirectory(root)));
  v1::ClusterStatus stored;
  std::vector<std::string> jobs;
  for (const std::string& entry : entries) {
    if (const std::optional<std::string> job = snapshot::UnescapeName(entry)) {
      stored.add_jobs()->set_name(jobs.emplace_back(*job));
    }
  }
  ASSIGN_OR_RETURN(std::string job, JobToRead(stored, {.name = wanted, .resume = true}));
  if (std::ranges::count(jobs, job) != 0) return job;
  return NotFound(Printable(root), " has no job ", Quoted(wanted), "; it has ", ListNames(jobs));
}

absl::StatusOr<FoundSnapshot> OpenStored(const fs::path& root, const SnapshotLocation& location) {
  ASSIGN_OR_RETURN(const std::string job, FindJob(root, location.job));
  ASSIGN_OR_RETURN(const snapshot::JobPaths paths, snapshot::JobPaths::Of(root, job));
  const auto with_choices = [&](const absl::Status& status) {
    std::vector<std::string> names;
    for (const std::string& entry :
         paths.storage().ListDirectory(paths.manifests()).value_or(std::vector<std::string>())) {
      if (const auto name = snapshot::SnapshotOfManifest(entry)) names.push_back(*name);
    }
    return absl::Status(status.code(), absl::StrCat(status.message(), "; --snapshot can choose ",
                                                    ListNames(names)));
  };
  std::string name = location.name;
  if (name.empty()) {
    const absl::StatusOr<std::string> head = snapshot::ReadHead(paths);
    if (!head.ok()) return with_choices(head.status());
    if (head->empty()) return with_choices(NotFound("job ", Quoted(job), " has no head"));
    name = *head;
  }
  ASSIGN_OR_RETURN(fs::path manifest, paths.Manifest(name));
  absl::StatusOr<snapshot::ManifestFile> file = snapshot::ReadManifest(paths, job, name);
  if (!file.ok()) return with_choices(file.status());
  ASSIGN_OR_RETURN(snapshot::PortableReader reader,
                   snapshot::PortableReader::Open(root, std::move(file->manifest)));
  return FoundSnapshot{std::move(reader), std::move(manifest), std::nullopt};
}

}  // namespace

bool IsCheckpoint(const fs::path& path) {
  return snapshot::LooksPortable(path).value_or(false) || !CheckpointsAt(path).empty();
}

absl::StatusOr<StoredJob> FindStoredJob(const fs::path& folder, const std::string& job) {
  RETURN_IF_ERROR(CheckReachable(folder));
  if (IsThere(folder / snapshot::kPortableManifest)) {
    return InvalidArgument(Printable(folder), " is a portable snapshot, not a snapshot directory");
  }
  const std::optional<fs::path> root = SnapshotDirectoryAt(folder);
  if (!root) {
    return NotFound(Printable(folder), " has no snapshot directory that this user can read");
  }
  ASSIGN_OR_RETURN(std::string name, FindJob(*root, job));
  return StoredJob{*root, std::move(name)};
}

absl::StatusOr<FoundSnapshot> FindSnapshot(const SnapshotLocation& location) {
  const fs::path& folder = location.folder;
  RETURN_IF_ERROR(CheckReachable(folder));
  std::error_code unused;
  if (!fs::is_regular_file(folder, unused)) {
    ASSIGN_OR_RETURN(const bool is_copy,
                     StorageOf(folder).Exists(folder / snapshot::kPortableManifest));
    if (is_copy) return OpenCopy(folder, location);
  }
  if (!location.job.empty()) {
    if (const auto root = SnapshotDirectoryAt(folder)) return OpenStored(*root, location);
  }
  const std::vector<fs::path> checkpoints = CheckpointsAt(folder);
  if (checkpoints.size() == 1) return OpenCheckpoint(checkpoints.front(), location);
  if (checkpoints.size() > 1) {
    return InvalidArgument(Printable(folder), " has several checkpoints; give one of ",
                           ListNames({checkpoints.begin(), checkpoints.end()}));
  }
  if (snapshot::LooksPortable(folder).value_or(false)) return OpenCopy(folder, location);
  if (SnapshotDirectoryAt(folder)) {
    return InvalidArgument(Printable(folder), " holds the snapshots of a cluster; name a job, and ",
                           "give the folder as --snapshot-dir");
  }
  return NotFound(Printable(folder), " holds no snapshot that this user can read. Give shard 0's ",
                  "snapshot directory or data directory, a portable snapshot or a checkpoint");
}

}  // namespace paramd::client
