// Where things are in the snapshot directory. docs/snapshots.md specifies it.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "core/storage.h"
#include "paramd/v1/snapshot.pb.h"

namespace paramd::snapshot {

// Turns a job's or a snapshot's name into one safe file name, at most three times as long. Distinct
// names stay distinct even on a file system that ignores case.
std::string EscapeName(const std::string& name);

// Returns the valid name for which EscapeName gives exactly `escaped`, if there is one.
std::optional<std::string> UnescapeName(const std::string& escaped);

// The snapshot whose manifest would have this file name, if any.
std::optional<std::string> SnapshotOfManifest(const std::string& file_name);

std::string NewPoolFileName(v1::SnapshotFile::Content content);
bool IsPoolFileName(const std::string& name);

std::filesystem::path JobsDirectory(const std::filesystem::path& root);

// Builds the paths of one job. Every name becomes a path here, and invalid ones are refused.
class JobPaths {
 public:
  static absl::StatusOr<JobPaths> Of(const std::filesystem::path& root, const std::string& job);

  const Storage& storage() const { return StorageOf(directory_); }
  const std::filesystem::path& directory() const { return directory_; }
  std::filesystem::path head() const { return directory_ / "HEAD"; }
  std::filesystem::path manifests() const { return directory_ / "snapshots"; }
  std::filesystem::path pool() const { return directory_ / "files"; }

  absl::StatusOr<std::filesystem::path> Manifest(const std::string& snapshot) const;
  absl::StatusOr<std::filesystem::path> PoolFile(const std::string& name) const;

 private:
  explicit JobPaths(std::filesystem::path directory) : directory_(std::move(directory)) {}

  std::filesystem::path directory_;
};

}  // namespace paramd::snapshot
