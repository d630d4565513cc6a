#include <optional>

#include "core/mapping.h"
#include "core/status.h"
#include "transport/port.h"
#include "transport/shm/handover.h"
#include "transport/shm/shm_link.h"

namespace paramd::transport {
namespace {

class ShmPort final : public Port {
 public:
  struct Pending {
    Offer offer;
    UniqueFd weights_fd;
    UniqueFd ring_fd;
  };

  ShmPort(Pending pending, Buffer ring) : pending_(std::move(pending)), ring_(std::move(ring)) {}

  absl::Status Accept() override {
    const std::optional<Pending> pending = std::exchange(pending_, std::nullopt);
    if (!pending) return Port::Accept();
    return pending->offer.Send({pending->weights_fd.get(), pending->ring_fd.get()});
  }

  absl::StatusOr<View> Receive(Frame& frame, std::size_t bytes) override {
    if (pending_ || frame.payload.size() > 0 || frame.header.ring_slot() >= kUploadWindow) {
      return InvalidArgument("an shm payload must be in one of the ", kUploadWindow,
                             " slots of an accepted ring");
    }
    return ring_.view.Slice(frame.header.ring_slot() * kMaxPayloadBytes, bytes);
  }

 private:
  std::optional<Pending> pending_;
  Buffer ring_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Port>> OpenShmPort(const Arena& weights,
                                                  v1::FrameHeader::Result& result) {
  RETURN_IF_ERROR(Annotate(weights.export_fd.status(), "the shard cannot share its weights"));
  UniqueFd weights_fd(dup(*weights.export_fd));
  if (!weights_fd.valid()) return ErrnoError("the shard cannot share its weights");
  ASSIGN_OR_RETURN(SharedMemory ring,
                   CreateSharedMemory("paramd-ring", kRingBytes, Access::kReadWrite));
  ASSIGN_OR_RETURN(Offer offer, Offer::Make());
  result.set_shm_socket(offer.socket_name());
  result.set_shm_token(offer.token());
  return std::make_unique<ShmPort>(
      ShmPort::Pending{std::move(offer), std::move(weights_fd), std::move(ring.fd)},
      std::move(ring.memory));
}

}  // namespace paramd::transport
