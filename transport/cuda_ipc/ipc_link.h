// The "cuda-ipc" transport, for a trainer with a GPU on the host of a shard with one. Payloads of
// both directions go through a ring on the shard's GPU, which the trainer maps.
//
// The shard allocates the ring, since memory whose exporter has died is undefined to the importer:
// a trainer's death must not touch the shard, while a shard's ends the trainer's link anyway.
#pragma once

#include <memory>

#include "transport/grpc/dialer.h"

namespace paramd::transport {

absl::StatusOr<std::unique_ptr<Link>> ConnectCudaIpc(const Dialer& dialer);

}  // namespace paramd::transport
