// Carries jobs from one cluster epoch into the next in the shards' memory, so that a lost
// connection between daemons costs no committed step.
//
// When a shard is lost, each job is suspended: the coordinator keeps its state, and the shards keep
// their pieces. If every shard still has the job when the next epoch begins, it is reinstated, and
// only the open attempt is void. Otherwise it is loaded from its head snapshot.
#pragma once

#include <cstdint>
#include <map>

#include "server/coordinator/job.h"

namespace paramd::server {

// What has been kept of each job, by job id and then by shard. Shards that kept nothing are absent.
using Holdings = std::map<std::uint64_t, std::map<std::uint32_t, v1::ShardMessage::Holding>>;

Holdings HoldingsIn(const Answers& answers);

// Whether the shards' memory is, or can be brought to be, the job's last committed step.
bool CanSuspend(const Job& job);

// Whether every shard has its part of that step, or the sealed sums from which the step follows.
bool CanReinstate(const Job& job, const Holdings& holdings);

// Sends the last update again to each shard that missed it. CanReinstate must hold.
void RollForward(Job& job, const Holdings& holdings);

// Has the shards serve the job again, in a new attempt. If one refuses, the job is loaded instead.
Task Reinstate(Job& job);

// Frees the memory of a suspended job that cannot be reinstated.
Task GiveUpMemory(Job& job);

}  // namespace paramd::server
