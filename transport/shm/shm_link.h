// The "shm" transport, for a trainer on the shard's host. Weights are mapped read-only; gradients
// go through a ring of this trainer's own, from which the shard adds them.
#pragma once

#include <memory>

#include "transport/grpc/grpc_link.h"

namespace paramd::transport {

inline constexpr std::size_t kRingBytes = kUploadWindow * kMaxPayloadBytes;

// Takes `pipes` only if it succeeds. Otherwise they need opening for "grpc" again.
absl::StatusOr<std::unique_ptr<Link>> ConnectShm(Pipes& pipes, const v1::Stamp& stamp,
                                                 const Await& await);

}  // namespace paramd::transport
