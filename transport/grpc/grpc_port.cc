#include "core/mapping.h"
#include "core/status.h"
#include "transport/port.h"

namespace paramd::transport {
namespace {

class GrpcPort final : public Port {
 public:
  absl::StatusOr<View> Receive(Frame& frame, std::size_t bytes) override {
    if (frame.payload.size() != bytes) {
      return InvalidArgument("the payload has ", frame.payload.size(),
                             " bytes, but its ranges need ", bytes);
    }
    if (!staging_.owner) {
      ASSIGN_OR_RETURN(staging_, MapPrivate(kMaxPayloadBytes));
    }
    const View staged = staging_.view.Slice(0, bytes);
    frame.payload.Take(staged.HostBytes());
    return staged;
  }

 private:
  Buffer staging_;  // Slices arrive in any sizes, and may split an element.
};

}  // namespace

std::unique_ptr<Port> OpenGrpcPort() { return std::make_unique<GrpcPort>(); }

}  // namespace paramd::transport
