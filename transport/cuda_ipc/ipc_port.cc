#include <algorithm>

#include "core/text.h"
#include "transport/ring.h"

namespace paramd::transport {

OpenedPort OpenCudaIpcPort(Gpu& gpu, std::size_t wanted_slot_bytes,
                           v1::FrameHeader::Result& result) {
  constexpr std::size_t kMaxSlotBytes = 320 * kMiB;
  const std::size_t slot_bytes =
      std::clamp(wanted_slot_bytes, kGpuRing.slot_bytes, kMaxSlotBytes) / kMiB * kMiB;
  absl::StatusOr<Ring> made = AllocateGpuRing(gpu, kGpuRing.WithSlotsOf(slot_bytes));
  // The smallest ring is slower, but still beats the other transports.
  if (!made.ok()) made = AllocateGpuRing(gpu);
  ASSIGN_OR_RETURN(Ring ring, std::move(made));
  result.set_ipc_slot_bytes(ring.shape.slot_bytes);
  ASSIGN_OR_RETURN(*result.mutable_ipc_handle(), gpu.Export(ring.memory));
  result.set_ipc_mark(RandomHex());
  const std::span mark(result.ipc_mark());
  RETURN_IF_ERROR(CopyNow(*gpu.NewStream(), ring.Slot(0, mark.size()), View::OfHost(mark)));
  return std::make_shared<RingPort>(std::move(ring), gpu);
}

}  // namespace paramd::transport
