// Following a cluster's status over time, and through its restarts.
#pragma once

#include "cli/commands.h"

namespace paramd::cli {

// Fails once the timeout has passed, with what the cluster is waiting for; or at once if a job
// could not be restored.
absl::Status AwaitRestored(const Arguments& arguments);

// Prints the status each second until Ctrl-C: in place on a terminal, and as JSON, a line each.
absl::Status WatchStatus(const Arguments& arguments);

}  // namespace paramd::cli
