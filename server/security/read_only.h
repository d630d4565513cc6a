#pragma once

#include "absl/status/status.h"
#include "paramd/v1/session.pb.h"

namespace paramd::server {

// Screens a message in the Session of a read-only token. One that passes changes no job: its Attach
// is marked as read-only.
absl::Status RestrictToReading(v1::TrainerMessage& message);

}  // namespace paramd::server
