// Carries jobs from one cluster epoch into the next in the daemons' memory, so that a lost
// connection, daemon or node costs no committed step.
//
// When a shard is lost, each job is suspended: the coordinator keeps its state, and the daemons
// keep their copies. A coordinator that lacks the state recalls it from the job's record. If some
// copy of every shard is at the job's last step, or is sealed for it, the job is reinstated, and
// only the open attempt is void. Otherwise it is loaded from its head snapshot.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "server/coordinator/job.h"

namespace paramd::server {

// A copy that a daemon has reported at the beginning of an epoch.
struct Held {
  std::uint32_t member = 0;
  v1::ShardMessage::Holding holding;
};

// Whether the daemons' memory is, or can be brought to be, the job's last committed step.
bool CanSuspend(const Job& job);

// Leaves suspended just those jobs that can be reinstated, with their copies, and drops all other
// copies before any job needs their memory. `stored` is what the snapshot directory holds.
Task ClaimCopies(Cluster& cluster, std::vector<Held> held,
                 const std::vector<snapshot::StoredJob>& stored,
                 std::function<Job&(const std::string&)> job_named);

// Has the daemons serve a suspended job again, in a new attempt. A primary that was lost is filled
// from its standby. Where that cannot be, as after a resize, the job is saved and loaded again.
Task Reinstate(Job& job);

}  // namespace paramd::server
