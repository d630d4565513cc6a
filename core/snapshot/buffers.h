// A model's persistent buffers, as a file of the pool.
#pragma once

#include "absl/status/statusor.h"
#include "core/snapshot/layout.h"
#include "core/spec.h"
#include "paramd/v1/snapshot.pb.h"

namespace paramd::snapshot {

absl::StatusOr<v1::SnapshotFile> SaveBuffers(const JobPaths& paths, const ModelBuffers& buffers);

// Verifies the file, and returns valid buffers in the order in which they were saved.
absl::StatusOr<ModelBuffers> LoadBuffers(const JobPaths& paths, const v1::SnapshotFile& stored);

}  // namespace paramd::snapshot
