#pragma once

#include <cstddef>

#include "kernels/optimizer.h"
#include "paramd/v1/control.pb.h"
#include "server/shard/job_memory.h"

namespace paramd::server {

// The kernel's arguments for one piece, whose tensor is at `position` among the sealed ones.
kernels::UpdateSegment PlanUpdate(const JobMemory& memory, std::size_t piece,
                                  const v1::Command::Apply& apply, int position);

}  // namespace paramd::server
