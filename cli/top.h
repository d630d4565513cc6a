#pragma once

#include "cli/commands.h"

namespace paramd::cli {

// Shows the live view until the user quits. It outlasts restarts and the end of any cluster.
absl::StatusOr<std::string> ShowTop(const Arguments& arguments);

}  // namespace paramd::cli
