// The CUDA driver's functions. paramd does not link libcuda, so that it starts without a driver.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace paramd::cuda {

// Returns the function as of CUDA 12.0, or null if the driver lacks it.
template <typename Function>
Function* FindInDriver(const char* name) {
  void* function = nullptr;
  if (cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault) != cudaSuccess) {
    cudaGetLastError();  // Clears the error, which the next kernel launch would report again.
    return nullptr;
  }
  return reinterpret_cast<Function*>(function);
}

}  // namespace paramd::cuda
