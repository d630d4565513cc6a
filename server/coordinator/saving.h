// Taking snapshots: cut between two steps, then written while training goes on.
#pragma once

#include <functional>

#include "server/coordinator/job.h"

namespace paramd::server {

// Queues the cut. coordinator.proto has the contract.
void RequestSnapshot(Job& job, const v1::CreateSnapshotRequest& request,
                     std::function<void(absl::StatusOr<v1::SnapshotInfo>)> done);

bool HeadIsCurrent(const Job& job);

// Starts an automatic snapshot. The job must be usable, and its archive idle.
std::shared_ptr<Save> CutAutomatically(Job& job);

// The time between the job's automatic snapshots. 0 means never.
Seconds SnapshotInterval(const Job& job);

// Cuts an automatic snapshot if one is due and no step would have to wait for it. Also fails a
// snapshot for which the coordinator's disk has timed out. Call it after every event.
void TendSnapshots(Job& job);

// The remaining tasks must run in Job::operations.

// Ends once the head holds the present state.
Task SaveAutomatically(Job& job);

// Like SaveAutomatically, for a job that is about to give up its memory. It also reads back the
// head's files that it did not just write, and saves again if one is bad.
Task SaveAndVerify(Job& job);

// Saves the job for the end of a cluster epoch, and sets `parked` to the result. Later operations
// wait until `parked` is reset.
Task Park(Job& job);

}  // namespace paramd::server
