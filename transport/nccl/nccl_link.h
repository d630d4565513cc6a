// The "nccl" transport, for GPUs on different hosts. Each side has a ring on its own GPU, and a
// ring slot is moved to the other side before a scatter's frame, or after a gather's. So a request
// that the shard delays or refuses leaves nothing pending in NCCL.
//
// Communicators that share a GPU deadlock unless all use them in one order. A trainer therefore
// takes a process-wide lock and offers the move on a third stream. The shard takes its own
// process-wide lock to accept, and its answer completes the move. The trainer's lock is always
// taken first.
#pragma once

#include <memory>

#include "transport/grpc/dialer.h"

namespace paramd::transport {

absl::StatusOr<std::unique_ptr<Link>> ConnectNccl(const Dialer& dialer);

}  // namespace paramd::transport
