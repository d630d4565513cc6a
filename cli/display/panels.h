// The framed parts of `paramctl top` below its curves. Each shows what fits into its box.
#pragma once

#include "absl/time/time.h"
#include "cli/display/canvas.h"
#include "cli/display/scene.h"

namespace paramd::cli {

// How many rows the panels of memory and of faults need, if each is `width` wide.
int SmallPanelsHeight(const WatchedJob& job, int width);

// How many rows the trainers' panel needs to show everything, if it is `width` wide.
int TrainersHeight(const v1::JobStatus& job, int width);

// Shows where each trainer's step goes, and any advice. If not all trainers fit, it shows those
// that the others wait for.
void DrawTrainers(Canvas& canvas, const Box& box, const v1::JobStatus& job);

// Shows the cluster's memory by tier, with this job's part of it.
void DrawMemory(Canvas& canvas, const Box& box, const WatchedJob& job);

// Shows which faults would cost the job no step, and where the others would set it back to.
void DrawSurvival(Canvas& canvas, const Box& box, const v1::JobStatus& job, absl::Time now);

}  // namespace paramd::cli
