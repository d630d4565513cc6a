// Finds a snapshot's files in whichever folder a user has at hand.
#pragma once

#include <filesystem>
#include <optional>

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

absl::StatusOr<FoundSnapshot> FindSnapshot(const SnapshotLocation& location);

}  // namespace paramd::client
