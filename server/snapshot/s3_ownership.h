// Keeps a snapshot directory in S3 to one cluster at a time.
//
// The owner rewrites the object "owner" every 2 seconds. A successor takes over at once after a
// stop, or with the same data directory, and otherwise after 10 seconds of silence.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/snapshot/ownership.h"

namespace paramd::snapshot {

// Like TakeOwnership. `lock_id` names a lock that this process holds for life, so an earlier owner
// that had the same one has ended, and need not be watched.
absl::StatusOr<std::unique_ptr<Ownership>> TakeOwnershipInS3(const std::filesystem::path& root,
                                                             const std::string& lock_id);

absl::Status CheckOwnerInS3(const std::filesystem::path& root, const std::string& owner);

}  // namespace paramd::snapshot
