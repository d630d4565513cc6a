// The coordinator's side of the snapshot directory: manifests and heads.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "paramd/v1/snapshot.pb.h"
#include "server/snapshot/ownership.h"

namespace paramd::snapshot {

class JobPaths;
class ManifestIndex;

// What the directory holds for one job.
struct StoredJob {
  std::string name;
  std::string head;                         // Empty if it has none.
  std::vector<v1::SnapshotInfo> snapshots;  // Oldest first. A damaged one has its name alone.
  absl::Status head_status;  // If not OK, the job may have a head, but which cannot be read.
  std::optional<v1::JobPolicy> policy;  // The newest snapshot's. Format 1 stores none.
};

// Every change is durable on return, and a crash leaves the old state or the new one. Calls for
// one job must not overlap each other or a Scan, and those that sweep would undo a SavePieces for
// it. Copies share their state.
class Store {
 public:
  // Creates the directory and its id if they are missing. `ownership` is checked just before each
  // change. Without one, the caller sees to it that nobody else uses the directory.
  static absl::StatusOr<Store> Open(const std::filesystem::path& root,
                                    std::shared_ptr<Ownership> ownership = nullptr);

  const std::filesystem::path& root() const { return root_; }
  const std::string& id() const { return id_; }
  // As in Ownership.
  std::string owner_file() const { return ownership_ ? ownership_->owner_file() : ""; }
  bool displaced() const { return ownership_ && ownership_->displaced(); }

  // Both fail if the directory is absent, rather than find it empty.
  absl::StatusOr<std::vector<StoredJob>> Scan() const;
  absl::StatusOr<StoredJob> ScanJob(const std::string& job) const;

  // The files with their present modification times. One that is missing, or has another size, is
  // DATA_LOSS.
  absl::StatusOr<std::vector<v1::SnapshotFile>> Examine(const std::string& job,
                                                        std::vector<v1::SnapshotFile> files) const;

  // Writes the buffers' file, then the manifest, and makes the snapshot the job's head unless it is
  // weights-only. `manifest` lists the shards' files. Returns its info, with `bytes` filled in. A
  // name in use is ALREADY_EXISTS. After a failure, the shards' files are left for Sweep.
  absl::StatusOr<v1::SnapshotInfo> Commit(v1::Manifest manifest) const;

  // The checked manifest, with a valid spec and state and the buffers read back into it. A damaged
  // one, or one of a newer format, is refused by file name.
  absl::StatusOr<v1::Manifest> Read(const std::string& job, const std::string& name) const;

  // Writes nothing if the snapshot is the head already.
  absl::Status SetHead(const std::string& job, const std::string& name) const;

  // Removes the manifest, then sweeps. The head is refused. After a failure the snapshot may be
  // gone or not; one that is gone is no error.
  absl::Status Delete(const std::string& job, const std::string& name) const;

  // Makes the job's manifests and head durable as they stand, then removes the files that no
  // manifest names. Removes none while a manifest is unreadable.
  absl::Status Sweep(const std::string& job) const;

  // With all its snapshots. A job that has no directory is no error.
  absl::Status DeleteJob(const std::string& job) const;

 private:
  Store(std::filesystem::path root, std::string id, std::shared_ptr<Ownership> ownership);

  absl::Status CheckOwned() const { return ownership_ ? ownership_->Check() : absl::OkStatus(); }
  // These two change the directory only if it is still owned.
  absl::Status Replace(const std::filesystem::path& path, const std::string& content) const;
  absl::Status RemoveAll(const std::vector<std::filesystem::path>& paths) const;

  StoredJob Describe(const JobPaths& paths, const std::string& name) const;

  std::filesystem::path root_;
  std::string id_;
  std::shared_ptr<Ownership> ownership_;
  std::shared_ptr<ManifestIndex> index_;
};

}  // namespace paramd::snapshot
