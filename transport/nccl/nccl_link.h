// The "nccl" transport, for GPUs on different hosts. Each side has a ring on its own GPU, and a
// slot is moved to the other's before a scatter's frame, or after a gather's. So a request that the
// shard holds or refuses leaves nothing pending in NCCL.
//
// Communicators that share a GPU deadlock unless all use them in one order. A trainer therefore
// takes its process's turn and offers the move on a third stream; the shard accepts by taking its
// own process's turn, and its answer completes the move. Nobody takes turns in the other order.
#pragma once

#include <memory>

#include "transport/grpc/dialer.h"

namespace paramd::transport {

absl::StatusOr<std::unique_ptr<Link>> ConnectNccl(const Dialer& dialer);

}  // namespace paramd::transport
