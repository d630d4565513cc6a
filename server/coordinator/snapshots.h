// A job's operations on its snapshots. coordinator.proto has the contracts. `info` outlives the
// task.
#pragma once

#include <cstdint>
#include <string>

#include "server/coordinator/job.h"

namespace paramd::server {

// "step-<finished steps>", which an empty name stands for in CreateSnapshot.
std::string DefaultSnapshotName(const Job& job);

Task CreateSnapshot(Job& job, std::string name, bool automatic, v1::SnapshotInfo& info);

// An empty name means the head. Restoring an offline job loads it.
Task VerifySnapshot(Job& job, std::string name, v1::SnapshotInfo& info);
Task RestoreSnapshot(Job& job, std::string name, bool weights_only, v1::SnapshotInfo& info);

Task DeleteSnapshot(Job& job, std::string name);
Task DeleteJob(Job& job);

// For a new epoch: returns the job to its head.
Task Revive(Job& job);

// For the cluster's stop: saves the job if it has changed, then holds it for good.
Task Park(Job& job);

// What would stop a snapshot of this name, as far as can be known before it is cut.
absl::Status CheckSnapshotName(const Job& job, const std::string& name);

}  // namespace paramd::server
