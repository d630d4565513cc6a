// The "cuda-ipc" transport, for a trainer with a GPU on the host of a shard with one. Payloads of
// both directions go through a ring on the shard's GPU, which the trainer maps.
//
// The shard allocates the ring, since imported memory becomes undefined when its exporter dies. A
// trainer's death must not harm the shard, whereas a shard's death ends the link anyway.
#pragma once

#include <memory>

#include "transport/grpc/dialer.h"

namespace paramd::transport {

absl::StatusOr<std::unique_ptr<Link>> ConnectCudaIpc(const Dialer& dialer);

}  // namespace paramd::transport
