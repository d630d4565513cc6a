// What the emulated GPUs have done. If $EMULATED_GPU_COUNTS names a folder, all processes of one
// program add to the same counts, which any other process can read.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

namespace paramd::emulation {

struct Counts {
  std::atomic<std::uint64_t> launches;
  std::atomic<std::uint64_t> copied_bytes;
  std::atomic<std::uint64_t> pcie_bytes;  // What copies and kernels moved to or from the host.
};

Counts& CountsOf(const std::string& program, int gpu);
Counts& OwnCounts(int gpu);

}  // namespace paramd::emulation
