// A job as `paramctl status` and waiting trainers see it.
#pragma once

#include "server/coordinator/job.h"

namespace paramd::server {

v1::JobStatus Describe(const Job& job);

// Returns the phase of JobTotals that the job's time currently counts towards.
const char* PhaseOfTime(const Job& job);

}  // namespace paramd::server
