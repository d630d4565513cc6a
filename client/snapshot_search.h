// Finds a snapshot's files in whichever folder a user has at hand.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/export.h"
#include "core/snapshot/portable.h"

namespace paramd::client {

struct FoundSnapshot {
  snapshot::PortableReader reader;
  std::filesystem::path manifest;
  // The framework's checkpoint that holds the snapshot, if one does.
  std::optional<std::filesystem::path> checkpoint;
};

// Whether `path` is a portable snapshot or a framework's checkpoint, even a damaged one.
bool IsCheckpoint(const std::filesystem::path& path);

struct StoredJob {
  std::filesystem::path snapshot_dir;
  std::string name;
};

// `folder` may be a snapshot directory or a data directory, and `job` may be a run's name.
absl::StatusOr<StoredJob> FindStoredJob(const std::filesystem::path& folder,
                                        const std::string& job);

absl::StatusOr<FoundSnapshot> FindSnapshot(const SnapshotLocation& location);

}  // namespace paramd::client
