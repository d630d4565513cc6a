// The checks that shard 0 makes before it uses a snapshot directory.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "server/coordinator/catalog.h"
#include "server/snapshot/store.h"

namespace paramd::server {

// Creates the directory if need be, and owns it for as long as the store lives. Fails if it lacks
// the catalog's jobs, if its storage cannot hold snapshots, or if a running cluster owns it.
// `lock_id` is the data directory's.
absl::StatusOr<snapshot::Store> OpenSnapshotDir(const std::filesystem::path& root, Catalog& catalog,
                                                const std::string& lock_id);

}  // namespace paramd::server
