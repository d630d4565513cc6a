#pragma once

#include "server/coordinator/job.h"

namespace paramd::server {

// Gives the job the spec that all of its ranks have come for. Where each piece lies follows from
// the spec, so the job is saved, and loaded anew. Once that has begun, every session has ended. It
// runs in Job::operations.
Task Grow(Job& job);

}  // namespace paramd::server
