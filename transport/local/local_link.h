// The transports for a trainer on the shard's host. The trainer maps the shard's weights read-only,
// and copies them itself. Gradients go through a ring of this trainer's own, from which the shard
// adds them. The shard allocates both, and each side's mapping outlives the other's process.
//
// With "cuda-ipc" the ring is on the shard's GPU. With "shm" it is in host memory, which a side
// that has a GPU pins; weights that lie on a GPU are then not mapped, but come through the ring.
#pragma once

#include <memory>
#include <string>

#include "transport/grpc/dialer.h"

namespace paramd::transport {

// `kind` is kShm or kCudaIpc.
absl::StatusOr<std::unique_ptr<Link>> ConnectLocal(const Dialer& dialer, Kind kind,
                                                   const std::string& fallback_reason);

}  // namespace paramd::transport
