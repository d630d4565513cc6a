#pragma once

#include <cstdint>
#include <string>

#include "tests/cc/simulation/client.h"

namespace paramd::simulation {

// What ranks and elastic trainers both do with a slot.
class Trainer : public Client {
 protected:
  Trainer(World& world, std::string name, std::uint32_t rank = 0)
      : Client(world, std::move(name), /*trains=*/true, rank) {}

  Batch NewBatch(const v1::Stamp& stamp, std::uint32_t slot, std::uint32_t slots);

  // Gathers the weights and computes. A refused gather leaves the batch without weights.
  Task Forward(Batch& batch);
  // Scatters what Recovery admits, with repeats, and then sends any patch. It may stall on the way.
  Task Backward(Batch& batch);
  // Waits for the shards to acknowledge all, and builds `request`, of which the referee is told.
  // ABORTED means that Recovery knows the slot to be void.
  Task PrepareFinish(Batch& batch, v1::TrainerMessage& request);
  // A slot's holder does not confirm its reads. The reply to its finish proves that no step
  // committed meanwhile.
  void CheckWeights(const Batch& batch);
};

}  // namespace paramd::simulation
