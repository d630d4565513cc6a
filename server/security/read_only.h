#pragma once

#include "absl/status/status.h"
#include "paramd/v1/session.pb.h"

namespace paramd::server {

// Refuses a Session message that a read-only token may not send, and marks an Attach as read-only.
// A message that passes changes no job.
absl::Status RestrictToReading(v1::TrainerMessage& message);

}  // namespace paramd::server
