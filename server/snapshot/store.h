// The coordinator's side of the snapshot directory: manifests and heads.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "core/storage.h"
#include "paramd/v1/snapshot.pb.h"
#include "server/snapshot/ownership.h"

namespace paramd::snapshot {

class JobPaths;
class ManifestIndex;

// What the directory holds for one job.
struct StoredJob {
  std::string name;
  std::string head;                         // Empty if it has none.
  std::vector<v1::SnapshotInfo> snapshots;  // Oldest first. A damaged snapshot has only its name.
  absl::Status head_status;  // If not OK, the job may have a head, but its name could not be read.
  std::optional<v1::JobPolicy> policy;  // From the newest snapshot. Format 1 stores none.
  std::uint64_t lasting_id = 0;         // The job's, from that snapshot. It is 0 in format 1.

  bool IsEmpty() const { return snapshots.empty() && head.empty() && head_status.ok(); }
};

// Every change is durable on return, and a crash leaves the old state or the new one. Calls for one
// job must not overlap each other or a Scan. Sweep and Delete must not overlap a SavePieces for the
// job, whose files they would remove. Copies of a Store share their state.
class Store {
 public:
  // Creates the directory and its id if they are missing. `ownership` is checked just before each
  // change. If it is null, the caller must ensure that nobody else uses the directory.
  static absl::StatusOr<Store> Open(const std::filesystem::path& root,
                                    std::shared_ptr<Ownership> ownership = nullptr);

  const std::filesystem::path& root() const { return root_; }
  const std::string& id() const { return id_; }
  // See Ownership.
  std::string owner_file() const { return ownership_ ? ownership_->owner_file() : ""; }
  bool displaced() const { return ownership_ && ownership_->displaced(); }

  // Both fail if the directory is absent, instead of reporting that it is empty.
  absl::StatusOr<std::vector<StoredJob>> Scan() const;
  absl::StatusOr<StoredJob> ScanJob(const std::string& job) const;

  // Returns the files with their present modification times. Fails with DATA_LOSS if one is missing
  // or has the wrong size.
  absl::StatusOr<std::vector<v1::SnapshotFile>> Examine(const std::string& job,
                                                        std::vector<v1::SnapshotFile> files) const;

  // Writes the buffers' file, then the manifest, and makes the snapshot the job's head unless it is
  // weights-only. `manifest` lists the shards' files. Returns its info, with `bytes` filled in. A
  // name in use is ALREADY_EXISTS. After a failure, the shards' files are left for Sweep.
  absl::StatusOr<v1::SnapshotInfo> Commit(v1::Manifest manifest) const;

  // Returns the manifest, validated and with its buffers read back in. If it is damaged or has a
  // newer format, the error names the file.
  absl::StatusOr<v1::Manifest> Read(const std::string& job, const std::string& name) const;

  // Gives the job `fork`, which has no snapshots, a copy of another job's snapshot as its head.
  // Returns its manifest. It counts as a call for `fork`, and that snapshot must stay meanwhile.
  absl::StatusOr<v1::Manifest> Fork(const std::string& job, const std::string& name,
                                    const std::string& fork, std::uint64_t lasting_id) const;

  // Writes nothing if the snapshot is the head already.
  absl::Status SetHead(const std::string& job, const std::string& name) const;

  // Removes the manifest, then sweeps. Deleting the head is refused, and deleting a missing
  // snapshot succeeds. After a failure, the snapshot may or may not be gone.
  absl::Status Delete(const std::string& job, const std::string& name) const;

  // Makes the job's manifests and head durable as they stand, then removes the files that no
  // manifest names. Removes none while a manifest is unreadable.
  absl::Status Sweep(const std::string& job) const;

  // Deletes the job's folder with all its snapshots. Succeeds if there is no such folder.
  absl::Status DeleteJob(const std::string& job) const;

 private:
  Store(std::filesystem::path root, std::string id, std::shared_ptr<Ownership> ownership);

  const Storage& storage() const { return StorageOf(root_); }
  absl::Status CheckOwned() const { return ownership_ ? ownership_->Check() : absl::OkStatus(); }
  // These three change the directory only if it is still owned.
  absl::Status Replace(const std::filesystem::path& path, const std::string& content) const;
  absl::Status RemoveAll(const std::vector<std::filesystem::path>& paths) const;
  absl::Status RemoveUnfinished(const std::filesystem::path& directory) const;

  StoredJob Describe(const JobPaths& paths, const std::string& name) const;

  std::filesystem::path root_;
  std::string id_;
  std::shared_ptr<Ownership> ownership_;
  std::shared_ptr<ManifestIndex> index_;
};

}  // namespace paramd::snapshot
