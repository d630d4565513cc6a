#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "client/job.h"

namespace paramd::client {

// Writes the job as it is now into the new folder `into`, as a portable snapshot called `name`, for
// a process that cannot see the snapshot directory. Steps wait meanwhile, and one tensor at a time
// is in memory. The folder appears whole and is durable on return; a failure leaves nothing.
//
// `same_frozen` is an earlier download of this job, made under the present revision(). Its frozen
// weights are linked instead of read again, if it still exists on the same file system.
absl::Status Download(Job& job, const std::string& name, const std::filesystem::path& into,
                      const std::optional<std::filesystem::path>& same_frozen = {});

}  // namespace paramd::client
