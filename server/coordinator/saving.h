// Taking snapshots: cut between two steps, then written while training goes on.
#pragma once

#include <functional>

#include "server/coordinator/job.h"

namespace paramd::server {

// Queues the cut. coordinator.proto has the contract.
void RequestSnapshot(Job& job, const v1::CreateSnapshotRequest& request,
                     std::function<void(absl::StatusOr<v1::SnapshotInfo>)> done);

// Cuts an automatic one if the job's policy wants it and no step would have to wait for that,
// and fails one that the coordinator's disk has left hanging. Follows every event.
void TendSnapshots(Job& job);

// The rest is for operations on the live state.

// Ends once the head holds the present state.
Task SaveAutomatically(Job& job);

// The same before the memory is given up. It also reads back the files that it did not write
// itself, and saves again if one is bad.
Task SaveAndVerify(Job& job);

// For the end of an epoch: saves the job, sets `parked`, and holds the job until that is reset.
Task Park(Job& job);

}  // namespace paramd::server
