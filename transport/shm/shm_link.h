// The "shm" transport, for a trainer on the shard's host. Weights are mapped read-only; gradients
// go through a ring of this trainer's own, from which the shard adds them. A side that has a GPU
// pins both.
#pragma once

#include <memory>

#include "transport/grpc/dialer.h"
#include "transport/ring.h"

namespace paramd::transport {

// The ring is small enough to stay in the processor's cache.
inline constexpr RingShape kShmRing{.slot_bytes = 2 * kMiB, .up_slots = 4, .down_slots = 0};

absl::StatusOr<std::unique_ptr<Link>> ConnectShm(const Dialer& dialer);

}  // namespace paramd::transport
