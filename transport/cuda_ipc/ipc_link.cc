#include "transport/cuda_ipc/ipc_link.h"

#include "core/gpu.h"
#include "transport/framed_link.h"
#include "transport/ring.h"

namespace paramd::transport {
namespace {

// Checks that the mapped memory is the shard's ring. A handle names no host, so a handle from
// another host could open some other memory.
absl::Status CheckMark(Gpu& gpu, const Ring& ring, const std::string& mark) {
  std::string found(mark.size(), '\0');
  ASSIGN_OR_RETURN(const View start, ring.CheckedSlot(0, mark.size()));
  RETURN_IF_ERROR(CopyNow(*gpu.NewStream(), View::OfHost(std::span(found)), start));
  return found == mark ? absl::OkStatus() : FailedPrecondition("the mapped memory is not the ring");
}

// Keeps a stream open until the ring is unmapped, since the shard frees the ring when its last
// stream ends.
struct Mapping {
  std::unique_ptr<Pipe> holder;
  Buffer memory;
};

absl::StatusOr<Ring> MapRing(Gpu& gpu, Dialer::Opened& opened) {
  const RingShape shape = kGpuRing.WithSlotsOf(opened.offer.ipc_slot_bytes());
  ASSIGN_OR_RETURN(const Buffer memory, gpu.Import(opened.offer.ipc_handle(), shape.bytes()));
  Ring ring{shape, {memory.view, std::make_shared<Mapping>(std::move(opened.pipe), memory)}};
  RETURN_IF_ERROR(CheckMark(gpu, ring, opened.offer.ipc_mark()));
  return ring;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Link>> ConnectCudaIpc(const Dialer& dialer) {
  Gpu& gpu = dynamic_cast<Gpu&>(*dialer.device());
  ASSIGN_OR_RETURN(Dialer::Opened opened, dialer.Open(Kind::kCudaIpc, 1));
  const absl::StatusOr<Ring> ring = MapRing(gpu, opened);
  RETURN_IF_ERROR(Annotate(ring.status(), "the shard's GPU is on another host, or out of reach"));
  ASSIGN_OR_RETURN(std::unique_ptr<Pipe> up, dialer.Join(opened.offer, kGpuRing.up_slots));
  ASSIGN_OR_RETURN(std::unique_ptr<Pipe> down, dialer.Join(opened.offer, kGpuRing.down_slots));
  return std::make_unique<FramedLink>(
      Kind::kCudaIpc, gpu,
      HalfLink{std::make_unique<RingCarrier>(*ring, Direction::kUp, gpu), std::move(up)},
      HalfLink{std::make_unique<RingCarrier>(*ring, Direction::kDown, gpu), std::move(down)});
}

}  // namespace paramd::transport
