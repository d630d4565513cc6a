#include "core/text.h"
#include "transport/ring.h"

namespace paramd::transport {

OpenedPort OpenCudaIpcPort(Gpu& gpu, v1::FrameHeader::Result& result) {
  ASSIGN_OR_RETURN(Ring ring, AllocateGpuRing(gpu));
  ASSIGN_OR_RETURN(*result.mutable_ipc_handle(), gpu.Export(ring.memory));
  result.set_ipc_mark(RandomHex());
  const std::span mark(result.ipc_mark());
  RETURN_IF_ERROR(CopyNow(*gpu.NewStream(), ring.Slot(0, mark.size()), View::OfHost(mark)));
  return std::make_shared<RingPort>(std::move(ring), gpu);
}

}  // namespace paramd::transport
