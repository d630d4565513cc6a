#pragma once

#include "absl/status/status.h"

namespace paramd::client {

// Call this before any use of gRPC. It fails in a process that was forked after the first call.
// There gRPC's threads are missing and its descriptors are the parent's, so its objects must not
// even be destroyed.
absl::Status CheckNotForked();

}  // namespace paramd::client
