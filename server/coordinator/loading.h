// Moving jobs into the shards' memory, and out of it when another job needs the room.
#pragma once

#include "server/coordinator/job.h"

namespace paramd::server {

// Like Job::Allocate, but while the job does not fit, idle jobs are saved and unloaded, the longest
// unused first. None is unloaded for a job that would still not fit, or that nobody has asked for.
Task AllocateMakingRoom(Job& job, v1::JobSpec spec, std::uint64_t state_bytes = 0);

// Returns an offline job to its head. A failure becomes its `offline_reason`.
Task Revive(Job& job);

// For a request that needs the job in memory: queues a Revive ahead of it, if it is not there.
void LoadOnUse(Job& job);

}  // namespace paramd::server
