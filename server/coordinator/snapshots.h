// A job's operations on the snapshots that it has; saving.h makes them. coordinator.proto has the
// contracts. `info` outlives the task.
#pragma once

#include <string>
#include <vector>

#include "server/coordinator/job.h"

namespace paramd::server {

// Null if there is none.
const v1::SnapshotInfo* FindSnapshot(const Job& job, const std::string& name);

v1::SnapshotList IndexOf(const snapshot::StoredJob& stored);

// After a change that the disk failed in the middle of: takes the list and the head from the disk.
Task ListAgain(Job& job);

// Has the shards read the files, and check their sizes and checksums.
Task VerifyFiles(Job& job, std::vector<v1::SnapshotFile> files);

// Notes that the snapshot is the head, and that no write has followed it.
void AdoptHead(Job& job, const v1::Manifest& manifest);
void RestartSchedule(Job& job);

// An empty name means the head. For the lane of checks.
Task VerifySnapshot(Job& job, std::string name, v1::SnapshotInfo& info);

// For the archive's lane.
Task DeleteSnapshot(Job& job, std::string name);

// The rest is for the lane of the live state.

// Ends once no snapshot is being written or deleted; fails rather than wait for a hung disk.
Task AwaitArchive(Job& job);

// An empty name means the head. Restoring an offline job loads it.
Task RestoreSnapshot(Job& job, std::string name, bool weights_only, v1::SnapshotInfo& info);

Task DeleteJob(Job& job);

}  // namespace paramd::server
