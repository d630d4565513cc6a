#pragma once

#include <cstdint>

#include "kernels/optimizer.h"
#include "paramd/v1/control.pb.h"
#include "server/shard/job_memory.h"

namespace paramd::server {

// The kernel's arguments for update number `step` of one trainable piece.
kernels::UpdateSegment PlanUpdate(const JobMemory& memory, std::size_t piece,
                                  const v1::Command::Apply& apply, std::uint64_t step);

}  // namespace paramd::server
