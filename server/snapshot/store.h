// The coordinator's side of the snapshot directory: manifests and heads.
#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "paramd/v1/snapshot.pb.h"

namespace paramd::snapshot {

// What the directory holds for one job.
struct StoredJob {
  std::string name;
  std::string head;                         // Empty if it has none.
  std::vector<v1::SnapshotInfo> snapshots;  // Oldest first. A damaged one has its name alone.
  absl::Status head_status;  // If not OK, the job has a head, but which cannot be read.
};

// The random id of the snapshot directory `root`, by which shards know that they share it.
absl::StatusOr<std::string> ReadDirectoryId(const std::filesystem::path& root);

// Every change is durable on return, and a crash leaves the old state or the new one. Calls for
// one job must not overlap each other, and those that sweep would undo a SavePieces for it.
class Store {
 public:
  // Creates the directory and its id if they are missing.
  static absl::StatusOr<Store> Open(const std::filesystem::path& root);

  const std::filesystem::path& root() const { return root_; }
  const std::string& id() const { return id_; }

  absl::StatusOr<std::vector<StoredJob>> Scan() const;

  // Writes the buffers' file, then the manifest, and makes the snapshot the job's head unless it is
  // weights-only. `manifest` lists the shards' files. Returns its info, with `bytes` filled in. A
  // name in use is ALREADY_EXISTS. After a failure, the shards' files are left for Sweep.
  absl::StatusOr<v1::SnapshotInfo> Commit(v1::Manifest manifest) const;

  // The checked manifest, with a valid spec and state and the buffers read back into it. A damaged
  // one, or one of a newer format, is refused by file name.
  absl::StatusOr<v1::Manifest> Read(const std::string& job, const std::string& name) const;

  absl::Status SetHead(const std::string& job, const std::string& name) const;

  // Removes the manifest, then sweeps. The head is refused.
  absl::Status Delete(const std::string& job, const std::string& name) const;

  // Makes the job's manifests and head durable as they stand, then removes the files that no
  // manifest names. Removes none while a manifest is unreadable.
  absl::Status Sweep(const std::string& job) const;

  // With all its snapshots. A job that has no directory is no error.
  absl::Status DeleteJob(const std::string& job) const;

 private:
  Store(std::filesystem::path root, std::string id) : root_(std::move(root)), id_(std::move(id)) {}

  std::filesystem::path root_;
  std::string id_;
};

}  // namespace paramd::snapshot
