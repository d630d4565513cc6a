// The files of frozen tensors, which one snapshot inherits from another.
#pragma once

#include <vector>

#include "server/coordinator/job.h"

namespace paramd::server {

std::vector<v1::SnapshotFile> FrozenFilesOf(const v1::Manifest& manifest);

// Fails unless the files are whole. Their sizes and times are always checked. They are read in full
// if they are small, if a time has changed, or if they have not been read for an hour. On success
// `files` has their present times.
Task CheckFrozenFiles(Job& job, std::vector<v1::SnapshotFile>& files);

// Makes the next snapshot write the frozen tensors from memory, after damage was found.
void DistrustFrozenFiles(Job& job);

}  // namespace paramd::server
