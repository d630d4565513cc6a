// What this process may use of the machine.
#pragma once

#include <cstdint>

namespace paramd::server {

// The physical memory, or the cgroup's limit if that is lower.
std::uint64_t UsableMemoryBytes();

int UsableCores();

}  // namespace paramd::server
