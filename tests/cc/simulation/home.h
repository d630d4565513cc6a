#pragma once

#include <cstdint>
#include <string>

#include "server/coordinator/coordinator.h"
#include "tests/cc/simulation/node_memory.h"

namespace paramd::simulation {

// What a daemon finds where it starts: its data directory and its keeper. Both outlive the daemon,
// and are lost with the node.
struct Home {
  std::string node;
  NodeMemory memory;
  std::uint64_t epoch = 0;
  server::CatalogContents catalog;  // Only shard 0 has one.
};

}  // namespace paramd::simulation
