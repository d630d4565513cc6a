// A job as `paramctl status` and waiting trainers see it.
#pragma once

#include "server/coordinator/job.h"

namespace paramd::server {

v1::JobStatus Describe(const Job& job);

// What the job's time goes to at present: a phase of JobTotals.
const char* PhaseOfTime(const Job& job);

}  // namespace paramd::server
