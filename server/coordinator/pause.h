// A planned stop waits for the end of a step, since most training loops cannot repeat one.
#pragma once

#include "server/coordinator/job.h"

namespace paramd::server {

// Lets the trainers finish the step that they have begun, keeps them from beginning another, and
// then parks the job. A step that takes much longer than the last one is given up.
void ParkBetweenSteps(Job& job);

}  // namespace paramd::server
