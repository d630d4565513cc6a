#pragma once

#include "server/coordinator/job.h"

namespace paramd::server {

// Whether no loaded job would lose a step with any one node.
bool AllJobsSurviveANode(const Cluster& cluster);

// Sets what the job would survive right now, and why not more.
void DescribeSurvival(const Job& job, v1::JobStatus& status);

}  // namespace paramd::server
