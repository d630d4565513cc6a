// What trainers tell of their work for display. No result depends on any of it, so a figure that
// makes no sense is left out and fails nothing.
#pragma once

#include "server/coordinator/job.h"

namespace paramd::server {

// Keeps what the trainer's status and the job's show.
void NoteFigures(Job& job, PeerId peer, const v1::SlotFigures& figures);

// Completes the outcome of the job's sealed attempt, whose items have been counted.
void AddFigures(const Job& job, v1::StepOutcome& outcome);

}  // namespace paramd::server
