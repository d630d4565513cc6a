#pragma once

#include <cstdint>
#include <string>

#include "tests/cc/simulation/client.h"

namespace paramd::simulation {

// What ranks and elastic trainers both do with a slot.
class Trainer : public Client {
 protected:
  Trainer(World& world, std::string name) : Client(world, std::move(name), /*trains=*/true) {}

  Batch NewBatch(const v1::Stamp& stamp, std::uint32_t slot, std::uint32_t slots);

  // Gathers the weights and computes. A refused gather leaves the batch without weights.
  Task Forward(Batch& batch);
  // Scatters, with repeats, until the shards have acknowledged all. It may stall on the way.
  Task Backward(const Batch& batch);
  // The request, of which the referee is told.
  v1::TrainerMessage Finish(const Batch& batch);
  // A holder confirms no read. The reply to its finish proves that it held the step throughout.
  void CheckWeights(const Batch& batch);
};

}  // namespace paramd::simulation
