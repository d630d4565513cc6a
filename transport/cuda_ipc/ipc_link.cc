#include "transport/cuda_ipc/ipc_link.h"

#include "core/gpu.h"
#include "transport/framed_link.h"
#include "transport/ring.h"

namespace paramd::transport {
namespace {

// A handle names no host, so one from elsewhere could in principle open some other memory.
absl::Status CheckMark(Gpu& gpu, const Ring& ring, const std::string& mark) {
  std::string found(mark.size(), '\0');
  ASSIGN_OR_RETURN(const View start, ring.CheckedSlot(0, mark.size()));
  const std::unique_ptr<Stream> stream = gpu.NewStream();
  stream->Copy(View::OfHost(std::span(found)), start);
  RETURN_IF_ERROR(stream->Record().Wait());
  return found == mark ? absl::OkStatus() : FailedPrecondition("the mapped memory is not the ring");
}

absl::StatusOr<Ring> MapRing(Gpu& gpu, const v1::FrameHeader::Result& offer) {
  ASSIGN_OR_RETURN(Buffer memory, gpu.Import(offer.ipc_handle(), kGpuRing.bytes()));
  Ring ring{kGpuRing, std::move(memory)};
  RETURN_IF_ERROR(CheckMark(gpu, ring, offer.ipc_mark()));
  return ring;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Link>> ConnectCudaIpc(const Dialer& dialer) {
  Gpu& gpu = dynamic_cast<Gpu&>(*dialer.device());
  ASSIGN_OR_RETURN(Dialer::Opened up, dialer.Open(Kind::kCudaIpc, kGpuRing.up_slots));
  const absl::StatusOr<Ring> ring = MapRing(gpu, up.offer);
  RETURN_IF_ERROR(Annotate(ring.status(), "the shard's GPU is on another host, or out of reach"));
  ASSIGN_OR_RETURN(std::unique_ptr<Pipe> down, dialer.Join(up.offer, kGpuRing.down_slots));
  return std::make_unique<FramedLink>(
      Kind::kCudaIpc, gpu,
      Lane{std::make_unique<RingCarrier>(*ring, Direction::kUp, gpu), std::move(up.pipe)},
      Lane{std::make_unique<RingCarrier>(*ring, Direction::kDown, gpu), std::move(down)});
}

}  // namespace paramd::transport
