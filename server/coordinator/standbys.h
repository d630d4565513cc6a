// Standbys: for each shard of a job, a second copy in the host memory of a daemon on another node.
// A standby reads its primary's sums at each seal and runs the same update, so it stays equal.
//
// It takes no gradients from the trainers, since its order of addition would differ. After a write
// or a restore the standbys are filled again. If a fault breaks one off, they have the job as it
// was before.
#pragma once

#include <cstdint>

#include "server/coordinator/job.h"

namespace paramd::server {

// What standbys have reserved on that daemon, over all jobs.
std::uint64_t StandbyBytes(const Cluster& cluster, std::uint32_t member);

// The command's source, for a copy that is to read from `copy`.
v1::Command::Source SourceFor(const Cluster& cluster, const Copy& copy);

// Whether the standby lies where it would survive its primary's node.
bool IsApart(const Cluster& cluster, std::uint32_t shard, const Copy& standby);

// If the job is idle and lacks standbys, queues a short piece of the work of making them, so that
// steps go on in between. Returns true if it has. Call it after every event.
bool TendStandbys(Job& job);

// Runs between the primaries' seal, which gave `sealed`, and the record. A standby that fails is
// retired, and the step goes on without it.
Task SealStandbys(Job& job, v1::Command seal, Answers sealed);

// Drops the standbys of those shards. None is added again for some seconds.
Task RetireStandbys(Job& job, const std::vector<std::uint32_t>& shards, const std::string& why);

}  // namespace paramd::server
