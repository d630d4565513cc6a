#include "server/security/read_only.h"

#include "core/status.h"

namespace paramd::server {

absl::Status RestrictToReading(v1::TrainerMessage& message) {
  using Message = v1::TrainerMessage;
  switch (message.kind_case()) {
    case Message::kAttach:
      if (message.attach().spec().optimizer() != v1::NO_OPTIMIZER) {
        return PermissionDenied("the token is read-only; attach without an optimizer");
      }
      if (message.attach().policy().ByteSizeLong() > 0) {
        return PermissionDenied(
            "the token is read-only; leave the job's snapshots and timeouts be");
      }
      message.mutable_attach()->set_read_only(true);
      return absl::OkStatus();
    case Message::kHold:
    case Message::kRelease:
    case Message::kReadState:
    case Message::kSeen:
    case Message::kRoutes:
    case Message::kHeartbeat:
    case Message::kDetach:
      return absl::OkStatus();
    default:
      return PermissionDenied("the token is read-only");
  }
}

}  // namespace paramd::server
