#pragma once

#include "server/coordinator/job.h"

namespace paramd::server {

v1::Survival SurvivalOf(const Job& job);

// Sets what the job would survive right now, and why not more.
void DescribeSurvival(const Job& job, v1::JobStatus& status);

}  // namespace paramd::server
