#pragma once

#include "absl/time/time.h"
#include "cli/display/canvas.h"
#include "cli/display/scene.h"

namespace paramd::cli {

// Lays out the screen of `paramctl top`, at any size. As room runs out, the panels of memory and
// faults go first, then the trainers, and then the curves.
Canvas DrawScene(const Scene& scene, const Surface& surface, absl::Time now);

}  // namespace paramd::cli
