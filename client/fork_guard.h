#pragma once

#include "absl/status/status.h"

namespace paramd::client {

// Comes before any use of gRPC, and fails in a process forked after its first call. There gRPC's
// threads are missing and its descriptors are the parent's, so none of it may even be destroyed.
absl::Status CheckNotForked();

}  // namespace paramd::client
