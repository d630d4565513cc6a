#pragma once

#include <cuda_runtime_api.h>

namespace paramd::kernels::cuda {

// Where kernels are launched. The stream's GPU must be the calling thread's current one.
struct Queue {
  cudaStream_t stream = nullptr;
  int multiprocessors = 1;
};

}  // namespace paramd::kernels::cuda
