// Keeps a snapshot directory in S3 to one cluster at a time. docs/s3.md has the rules.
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
