// What clients do with the job. The trainers are models of client/slot.cc.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "tests/cc/simulation/client.h"

namespace paramd::simulation {

std::unique_ptr<Client> NewRank(World& world, std::string name, std::uint32_t rank,
                                std::uint32_t world_size);

std::unique_ptr<Client> NewElasticTrainer(World& world, std::string name, std::uint32_t per_step);

// Reads the weights over and over, with a hold or without. `reads` counts the reads that it
// accepts.
std::unique_ptr<Client> NewReader(World& world, std::string name, std::uint64_t& reads);

// Replaces the weights once, as load_state_dict does, or breaks off in the middle of that.
std::unique_ptr<Client> NewWriter(World& world, std::string name);

}  // namespace paramd::simulation
