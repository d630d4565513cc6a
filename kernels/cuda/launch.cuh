#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstddef>

#include "kernels/cuda/queue.h"

namespace paramd::kernels::cuda {

inline constexpr unsigned kBlockThreads = 256;

constexpr std::size_t DivideUp(std::size_t count, std::size_t part) {
  return (count + part - 1) / part;
}

// A grid may get fewer blocks than it asks for, so kernels loop by gridDim.
template <typename... Parameters, typename... Arguments>
cudaError_t Launch(void (*kernel)(Parameters...), std::size_t blocks, Queue queue,
                   const Arguments&... arguments) {
  if (blocks == 0) return cudaSuccess;
  const std::size_t most_blocks = std::size_t{1024} * queue.multiprocessors;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(std::min(blocks, most_blocks)));
  config.blockDim = dim3(kBlockThreads);
  config.stream = queue.stream;
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace paramd::kernels::cuda
