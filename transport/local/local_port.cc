#include <algorithm>
#include <optional>
#include <vector>

#include "core/mapping.h"
#include "core/mutex.h"
#include "core/status.h"
#include "transport/local/handover.h"
#include "transport/ring.h"

namespace paramd::transport {
namespace {

// With slots of this size, a CPU's ring stays in the processor's cache.
constexpr std::size_t kLeastSlotBytes = 2 * kMiB;
constexpr std::size_t kMostPinnedSlotBytes = 32 * kMiB;
constexpr std::size_t kMostGpuSlotBytes = 320 * kMiB;

// A shard on a GPU lets gradients wait in the ring, so that it adds many in one launch.
RingShape ShapeFor(const Device& device, std::size_t wanted_slot_bytes,
                   std::size_t most_slot_bytes) {
  const std::size_t slot_bytes =
      std::clamp(wanted_slot_bytes, kLeastSlotBytes, most_slot_bytes) / kMiB * kMiB;
  if (device.id().is_host()) return {.slot_bytes = slot_bytes, .up_slots = 4, .down_slots = 0};
  return {.slot_bytes = slot_bytes, .up_slots = 6, .down_slots = 2, .deferred = 4};
}

absl::StatusOr<UniqueFd> Duplicate(const absl::StatusOr<int>& fd, const char* failure) {
  RETURN_IF_ERROR(Annotate(fd.status(), failure));
  UniqueFd copy(dup(*fd));
  if (!copy.valid()) return ErrnoError(failure);
  return copy;
}

struct SharedRing {
  Ring ring;
  UniqueFd fd;
};

absl::StatusOr<SharedRing> MakeHostRing(Device& device, std::size_t wanted_slot_bytes) {
  const RingShape shape = ShapeFor(device, wanted_slot_bytes, kMostPinnedSlotBytes);
  ASSIGN_OR_RETURN(SharedMemory shared,
                   CreateSharedMemory("paramd-ring", shape.bytes(), Access::kReadWrite));
  ASSIGN_OR_RETURN(Buffer memory, device.Pin(std::move(shared.memory), Access::kReadWrite));
  return SharedRing{{shape, std::move(memory)}, std::move(shared.fd)};
}

absl::StatusOr<SharedRing> MakeGpuRing(Device& gpu, std::size_t wanted_slot_bytes) {
  const RingShape shape = ShapeFor(gpu, wanted_slot_bytes, kMostGpuSlotBytes);
  absl::StatusOr<Arena> arena =
      gpu.AllocateArena(shape.bytes(), Tier::kDevice, /*exportable=*/true);
  // A smaller ring is slower, but still beats the other transports.
  if (absl::IsResourceExhausted(arena.status()) && shape.slot_bytes > kLeastSlotBytes) {
    return MakeGpuRing(gpu, shape.slot_bytes / 4);
  }
  RETURN_IF_ERROR(arena.status());
  ASSIGN_OR_RETURN(UniqueFd fd, Duplicate(arena->export_fd, "the shard cannot share GPU memory"));
  return SharedRing{{shape, std::move(arena->memory)}, std::move(fd)};
}

class LocalPort final : public RingPort {
 public:
  struct Pending {
    Offer offer;
    std::vector<UniqueFd> fds;
  };

  LocalPort(Pending pending, Ring ring, Device& device)
      : RingPort(std::move(ring), device), pending_(std::move(pending)) {}

  absl::Status Accept(const Gone& gone) override {
    const MutexLock lock(mutex_);
    const std::optional<Pending> pending = std::exchange(pending_, std::nullopt);
    if (!pending) return RingPort::Accept(gone);
    std::vector<int> fds(pending->fds.size());
    std::ranges::transform(pending->fds, fds.begin(), &UniqueFd::get);
    return pending->offer.Send(fds);
  }

 private:
  Mutex mutex_;
  std::optional<Pending> pending_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

OpenedPort OpenLocalPort(Kind kind, Device& device, const Arena& weights,
                         std::size_t wanted_slot_bytes, const std::filesystem::path& socket_dir,
                         v1::FrameHeader::Result& result) {
  v1::FrameHeader::Memory& offered = *result.mutable_memory();
  std::vector<UniqueFd> fds;
  if (const View view = weights.memory.view; view.on_host() || kind == Kind::kCudaIpc) {
    ASSIGN_OR_RETURN(fds.emplace_back(),
                     Duplicate(weights.export_fd, "the shard cannot share its weights"));
    offered.set_weight_bytes(view.size());
    offered.set_weights_on_gpu(!view.on_host());
  }
  ASSIGN_OR_RETURN(SharedRing shared, (kind == Kind::kCudaIpc ? MakeGpuRing : MakeHostRing)(
                                          device, wanted_slot_bytes));
  fds.push_back(std::move(shared.fd));
  const RingShape& shape = shared.ring.shape;
  offered.set_slot_bytes(shape.slot_bytes);
  offered.set_up_slots(shape.up_slots);
  offered.set_down_slots(shape.down_slots);
  offered.set_deferred_slots(shape.deferred);
  ASSIGN_OR_RETURN(Offer offer, Offer::Make(socket_dir));
  result.set_shm_socket(offer.socket_name());
  result.set_shm_token(offer.token());
  return std::make_shared<LocalPort>(LocalPort::Pending{std::move(offer), std::move(fds)},
                                     std::move(shared.ring), device);
}

}  // namespace paramd::transport
