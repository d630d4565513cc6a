#include "server/snapshot_dir.h"

#include "core/snapshot/layout.h"
#include "core/status.h"
#include "core/text.h"
#include "server/snapshot/ownership.h"
#include "server/snapshot/s3_ownership.h"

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
    ASSIGN_OR_RETURN(const bool exists, paths.storage().Exists(manifest));
    if (exists) continue;
    return FailedPrecondition(Quoted(root), " is not this cluster's snapshot directory: job ",
                              Quoted(entry.job()),
                              " is not there. Mount its volume or correct --snapshot-dir; to start "
                              "without the cluster's jobs, remove ",
                              Quoted(catalog.directory()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<snapshot::Store> OpenSnapshotDir(const std::filesystem::path& root, Catalog& catalog,
                                                const std::string& lock_id) {
  const Storage& storage = StorageOf(root);
  RETURN_IF_ERROR(CheckHoldsTheJobs(root, catalog));
  RETURN_IF_ERROR(storage.CreateDirectories(root, Visibility::kPrivate));
  RETURN_IF_ERROR(storage.Probe(root));
  ASSIGN_OR_RETURN(std::unique_ptr<snapshot::Ownership> ownership,
                   storage.is_file_system() ? snapshot::TakeOwnership(root)
                                            : snapshot::TakeOwnershipInS3(root, lock_id));
  ASSIGN_OR_RETURN(snapshot::Store store, snapshot::Store::Open(root, std::move(ownership)));
  if (const absl::Status status = catalog.PutSnapshotDirId(store.id()); !status.ok()) {
    Log({Severity::kError, std::string(status.message())});
  }
  return store;
}

}  // namespace paramd::server
