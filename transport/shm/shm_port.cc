#include <optional>

#include "core/mapping.h"
#include "core/mutex.h"
#include "core/status.h"
#include "transport/shm/handover.h"
#include "transport/shm/shm_link.h"

namespace paramd::transport {
namespace {

class ShmPort final : public RingPort {
 public:
  struct Pending {
    Offer offer;
    UniqueFd weights_fd;
    UniqueFd ring_fd;
  };

  ShmPort(Pending pending, Buffer ring, Device& device)
      : RingPort({kShmRing, std::move(ring)}, device), pending_(std::move(pending)) {}

  absl::Status Accept(const Gone& gone) override {
    const MutexLock lock(mutex_);
    const std::optional<Pending> pending = std::exchange(pending_, std::nullopt);
    if (!pending) return RingPort::Accept(gone);
    return pending->offer.Send({pending->weights_fd.get(), pending->ring_fd.get()});
  }

 private:
  Mutex mutex_;
  std::optional<Pending> pending_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

OpenedPort OpenShmPort(Device& device, const Arena& weights,
                       const std::filesystem::path& socket_dir, v1::FrameHeader::Result& result) {
  RETURN_IF_ERROR(Annotate(weights.export_fd.status(), "the shard cannot share its weights"));
  UniqueFd weights_fd(dup(*weights.export_fd));
  if (!weights_fd.valid()) return ErrnoError("the shard cannot share its weights");
  ASSIGN_OR_RETURN(SharedMemory shared,
                   CreateSharedMemory("paramd-ring", kShmRing.bytes(), Access::kReadWrite));
  ASSIGN_OR_RETURN(Buffer ring, device.Pin(std::move(shared.memory), Access::kReadWrite));
  ASSIGN_OR_RETURN(Offer offer, Offer::Make(socket_dir));
  result.set_shm_socket(offer.socket_name());
  result.set_shm_token(offer.token());
  return std::make_shared<ShmPort>(
      ShmPort::Pending{std::move(offer), std::move(weights_fd), std::move(shared.fd)},
      std::move(ring), device);
}

}  // namespace paramd::transport
