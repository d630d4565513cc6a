// The machine that this process runs on, and what it may use of it.
#pragma once

#include <cstdint>
#include <string>

namespace paramd {

// The physical memory, or the cgroup's limit if that is lower.
std::uint64_t UsableMemoryBytes();

// The cores in the affinity mask, or the cgroup's quota rounded up if that is lower.
int UsableCores();

std::string HostName();

// Differs between hosts and between boots, but not between the containers of one host. Empty if it
// cannot be read.
std::string BootId();

}  // namespace paramd
