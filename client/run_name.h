// Lets a reader give the name that paramd-run printed. The frameworks' adapters name a run's jobs
// RUN-<8 hexadecimal digits>, with any further suffixes after a dash.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/job.h"

namespace paramd::client {

// Returns the job that has this name, or else the trained jobs of the run that has it.
std::vector<std::string> JobsCalled(const v1::ClusterStatus& cluster, const std::string& name);

// If `options.name` names a run, returns the run's only trained job, which requires `resume`.
// Returns the name itself if a job has that name, or if no such run is known.
absl::StatusOr<std::string> JobToRead(const v1::ClusterStatus& cluster, const JobOptions& options);

}  // namespace paramd::client
