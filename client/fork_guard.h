#pragma once

#include "absl/status/status.h"

namespace paramd::client {

// Fails in a process that was forked while gRPC was running. Its threads are missing there, and
// its sockets are the parent's, so nothing of it may be used or even destroyed.
absl::Status CheckNotForked();

}  // namespace paramd::client
