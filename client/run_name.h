// Lets a reader give the name that paramd-run printed. The frameworks' adapters name a run's jobs
// RUN-<8 hexadecimal digits>, with any further suffixes after a dash.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "client/job.h"

namespace paramd::client {

// The one trained job of the run `options.name`, which takes `resume`. If a job has that very name,
// or no such run is known, it is the name itself.
absl::StatusOr<std::string> JobToRead(const v1::ClusterStatus& cluster, const JobOptions& options);

}  // namespace paramd::client
