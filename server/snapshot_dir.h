// What shard 0 makes sure of before it uses a snapshot directory.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "server/coordinator/catalog.h"
#include "server/snapshot/store.h"

namespace paramd::server {

// Creates the directory if need be, and owns it for as long as the store lives. Refuses one that
// lacks the catalog's jobs, one whose file system cannot hold snapshots, and a running cluster's.
absl::StatusOr<snapshot::Store> OpenSnapshotDir(const std::filesystem::path& root,
                                                Catalog& catalog);

}  // namespace paramd::server
