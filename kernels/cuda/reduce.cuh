#pragma once

#include <cuda_runtime.h>

#include "kernels/cuda/launch.cuh"

namespace paramd::kernels::cuda {

inline constexpr unsigned kWarpThreads = 32;

// Combines the values of each team of `team_size` neighbouring threads, a power of two, in a fixed
// order. Every thread of the block must call it, and gets its team's result.
template <typename Value, typename Combine>
__device__ Value ReduceInTeam(Value value, unsigned team_size, const Combine& combine) {
  for (unsigned distance = 1; distance < team_size && distance < kWarpThreads; distance *= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffff, value, static_cast<int>(distance)));
  }
  if (team_size <= kWarpThreads) return value;

  __shared__ Value of_warps[kBlockThreads / kWarpThreads];
  if (threadIdx.x % kWarpThreads == 0) of_warps[threadIdx.x / kWarpThreads] = value;
  __syncthreads();
  const Value* const of_team = of_warps + (threadIdx.x & ~(team_size - 1)) / kWarpThreads;
  value = of_team[0];
  for (unsigned warp = 1; warp < team_size / kWarpThreads; ++warp) {
    value = combine(value, of_team[warp]);
  }
  __syncthreads();
  return value;
}

__device__ inline float SumInTeam(float value, unsigned team_size = kBlockThreads) {
  return ReduceInTeam(value, team_size, [](float a, float b) { return a + b; });
}

}  // namespace paramd::kernels::cuda
