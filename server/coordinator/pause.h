// A planned stop comes between two steps, since most training loops cannot compute one again.
#pragma once

#include "server/coordinator/job.h"

namespace paramd::server {

// Queues Park for when the trainers have finished the step that they have begun, and keeps them
// from beginning another. A step that takes much longer than the last one is given up.
void ParkBetweenSteps(Job& job);

}  // namespace paramd::server
