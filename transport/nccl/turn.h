#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "transport/nccl/communicator.h"

namespace paramd::transport::nccl {

// The right to this process's one NCCL transfer, since two at once can deadlock on a GPU. It ends
// with the pointer, on any thread.
//
// A transfer needs the turns of both processes, and all take them in one order: a trainer's before
// a daemon's, and daemons' by index.
using Turn = std::shared_ptr<const void>;

// Waits until the turn is free, or `watch` fails.
absl::StatusOr<Turn> TakeTurn(const Communicator::Watch& watch);

}  // namespace paramd::transport::nccl
