// Moving jobs into the shards' memory, and out of it when another job needs the room.
#pragma once

#include "server/coordinator/job.h"

namespace paramd::server {

// Like Job::Allocate, but saves and unloads idle jobs until the job fits, the longest unused first,
// and then retires standbys. Nothing is unloaded for a job that would still not fit, or that no
// request is waiting for.
Task AllocateMakingRoom(Job& job, v1::JobSpec spec, std::uint64_t state_bytes = 0);

// Whether `spec` would fit in the job's place, once the jobs without trainers were unloaded.
bool WouldFitInsteadOf(const Job& job, const v1::JobSpec& spec);

// How much of a loaded job lies in host memory only because the shards' GPUs had no room for it.
std::uint64_t SpilledBytes(const Job& job);

// Frees a job's memory without saving it.
Task GiveUpMemory(Job& job);

// Returns an offline job to its head, which is first made current if the job is suspended. A
// failure becomes its `offline_reason`.
Task Revive(Job& job);

// Queues a Revive unless the job is in memory or on its way there. Call it before queueing a
// request that needs the job loaded.
void LoadOnUse(Job& job);

}  // namespace paramd::server
