// Operations on a job's existing snapshots; saving.h creates them. coordinator.proto has the
// contracts. An `info` argument must outlive the task.
#pragma once

#include <string>
#include <vector>

#include "server/coordinator/job.h"

namespace paramd::server {

// Returns null if the job has no snapshot of that name.
const v1::SnapshotInfo* FindSnapshot(const Job& job, const std::string& name);
absl::Status CheckSnapshotExists(const Job& job, const std::string& name);
// An empty name means any snapshot.
bool IsBeingForked(const Job& job, const std::string& name);

v1::SnapshotList IndexOf(const snapshot::StoredJob& stored);

// Reads the list of snapshots and the head from the disk, as is needed after a change has failed.
Task ListAgain(Job& job);

// Has the shards read the files, and check their sizes and checksums.
Task VerifyFiles(Job& job, std::vector<v1::SnapshotFile> files);

// Notes that the snapshot is the head, and that no write has followed it.
void AdoptHead(Job& job, const v1::Manifest& manifest);
void RestartSchedule(Job& job);

// Runs in Job::checks. An empty name means the head.
Task VerifySnapshot(Job& job, std::string name, v1::SnapshotInfo& info);

// Runs in Job::archive.
Task DeleteSnapshot(Job& job, std::string name);

// The remaining tasks must run in Job::operations.

// Ends once no snapshot is being written or deleted; fails rather than wait for a hung disk.
Task AwaitArchive(Job& job);

// An empty name means the head. Restoring an offline job loads it.
Task RestoreSnapshot(Job& job, std::string name, bool weights_only, v1::SnapshotInfo& info);

// Loads an offline job under a spec that has grown from its head's. It stays offline on failure.
Task LoadHeadAs(Job& job, const v1::JobSpec& spec);

Task DeleteJob(Job& job);

}  // namespace paramd::server
