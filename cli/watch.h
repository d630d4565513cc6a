// Following a cluster's status over time, and through its restarts.
#pragma once

#include "cli/commands.h"

namespace paramd::cli {

// Waits until the cluster is restored. At the timeout, the error says what the cluster is waiting
// for. It fails at once if a job could not be restored.
absl::Status AwaitRestored(const Arguments& arguments);

// Prints the status each second until Ctrl-C. A terminal is redrawn in place, and JSON gets one
// line for each status.
absl::Status WatchStatus(const Arguments& arguments);

}  // namespace paramd::cli
