#include "server/snapshot_dir.h"

#include "absl/cleanup/cleanup.h"
#include "core/file.h"
#include "core/snapshot/layout.h"
#include "core/status.h"
#include "core/text.h"
#include "server/snapshot/ownership.h"

namespace paramd::server {
namespace {

// Detects an unmounted volume, which looks like a new directory. A new directory is accepted if the
// jobs were copied into it.
absl::Status CheckHoldsTheJobs(const std::filesystem::path& root, const Catalog& catalog) {
  const absl::StatusOr<std::string> id = snapshot::ReadDirectoryId(root);
  if (!absl::IsNotFound(id.status())) RETURN_IF_ERROR(id.status());
  const std::string known = catalog.snapshot_dir_id();
  if (id.ok() && (known.empty() || *id == known)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const CatalogContents contents, catalog.Contents());
  for (const v1::CatalogEntry& entry : contents.jobs) {
    if (entry.snapshots().head().empty()) continue;
    ASSIGN_OR_RETURN(const auto paths, snapshot::JobPaths::Of(root, entry.job()));
    ASSIGN_OR_RETURN(const auto manifest, paths.Manifest(entry.snapshots().head()));
    ASSIGN_OR_RETURN(const bool exists, Exists(manifest));
    if (exists) continue;
    return FailedPrecondition(Quoted(root), " is not this cluster's snapshot directory: job ",
                              Quoted(entry.job()),
                              " is not there. Mount its volume or correct --snapshot-dir; to start "
                              "without the cluster's jobs, remove ",
                              Quoted(catalog.directory()));
  }
  return absl::OkStatus();
}

// Does in `folder` what snapshots do: syncs, replaces a file by renaming, and renames a directory.
absl::Status TryOperations(const std::filesystem::path& folder) {
  RETURN_IF_ERROR(CreateDirectories(folder / "before", Visibility::kPrivate));
  RETURN_IF_ERROR(WriteFileAtomically(folder / "before/file", "old"));
  RETURN_IF_ERROR(WriteFileAtomically(folder / "before/file", "new"));
  RETURN_IF_ERROR(Rename(folder / "before", folder / "after"));
  ASSIGN_OR_RETURN(const std::string content, ReadFile(folder / "after/file", kKiB));
  if (content != "new") return DataLoss("a file that was replaced has its old content");
  return Remove(folder);
}

absl::Status ProbeFileSystem(const std::filesystem::path& root) {
  const std::filesystem::path folder = root / (kTemporaryPrefix + RandomHex());
  const absl::Cleanup remove = [&] { Remove(folder).IgnoreError(); };
  const absl::Status status = TryOperations(folder);
  // Jobs can be loaded from a full disk, and deleting snapshots makes room on it.
  if (absl::IsResourceExhausted(status)) return absl::OkStatus();
  return Annotate(status, absl::StrCat("the file system of ", Quoted(root),
                                       " cannot hold snapshots, which need writes, syncs and "
                                       "renames of files and directories"));
}

}  // namespace

absl::StatusOr<snapshot::Store> OpenSnapshotDir(const std::filesystem::path& root,
                                                Catalog& catalog) {
  RETURN_IF_ERROR(CheckHoldsTheJobs(root, catalog));
  RETURN_IF_ERROR(CreateDirectories(root, Visibility::kPrivate));
  RETURN_IF_ERROR(ProbeFileSystem(root));
  ASSIGN_OR_RETURN(std::unique_ptr<snapshot::Ownership> ownership, snapshot::TakeOwnership(root));
  ASSIGN_OR_RETURN(snapshot::Store store, snapshot::Store::Open(root, std::move(ownership)));
  if (const absl::Status status = catalog.PutSnapshotDirId(store.id()); !status.ok()) {
    Log({Severity::kError, std::string(status.message())});
  }
  return store;
}

}  // namespace paramd::server
