// The "nccl" transport, for GPUs on different hosts. Each side has a ring on its own GPU, and a
// ring slot is moved to the other side before a scatter's frame, or after a gather's. So a request
// that the shard delays or refuses leaves nothing pending in NCCL.
//
// Communicators that share a GPU deadlock unless all use them in one order. A trainer therefore
// takes a process-wide lock and offers the move on a third stream. The shard takes its own
// process-wide lock to accept, and its answer completes the move. The trainer's lock is always
// taken first.
//
// NCCL's connections are not encrypted. NCCL 2.32 can encrypt them only if it was built with
// OpenSSL, which torch's copy is not. Such a copy accepts a key and then cannot connect, so it is
// given none. A trainer that fails while setting up leaves one of NCCL's threads and sockets in the
// daemon.
#pragma once

#include <memory>

#include "transport/grpc/dialer.h"

namespace paramd::transport {

absl::StatusOr<std::unique_ptr<Link>> ConnectNccl(const Dialer& dialer);

}  // namespace paramd::transport
