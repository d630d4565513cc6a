// What is done to a run from outside. Each picks its own victim, and may find none.
#pragma once

#include <span>

#include "tests/cc/simulation/deployment.h"

namespace paramd::simulation {

using Disturbance = void (*)(World&, Deployment&);

std::span<const Disturbance> Faults();

// Returns paramctl's calls, and writes. Their answers are checked too.
std::span<const Disturbance> OperatorCalls();

// From now on, restores the head whenever the status asks for that.
void KeepRepairing(World& world, Deployment& deployment);

// One of the faults. Copies differ for only a moment after a commit, which a fault at a random time
// seldom hits.
void LoseNodeAtCommit(World& world, Deployment& deployment);

}  // namespace paramd::simulation
