// Stands in for CUDA's header of this name, so that a host compiler can build kernel source. Each
// CUDA thread is a real thread, which lets ThreadSanitizer see a missing __syncthreads.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>

// NOLINTBEGIN: the names are CUDA's.
#undef __shared__
#undef __launch_bounds__
#define __shared__ static  // Blocks run one at a time.
#define __launch_bounds__(...)

namespace paramd::emulation {

extern thread_local uint3 thread_index;
extern thread_local uint3 block_index;
extern thread_local dim3 grid_size;

cudaError_t LaunchKernel(const cudaLaunchConfig_t& config, std::function<void()> thread);
void SyncThreads();

// Where the bytes really are. Ends the process unless the running kernel may make this access.
void* Resolve(const void* address, std::size_t bytes, std::size_t alignment, bool writes);

}  // namespace paramd::emulation

#define threadIdx (::paramd::emulation::thread_index)
#define blockIdx (::paramd::emulation::block_index)

inline void __syncthreads() { paramd::emulation::SyncThreads(); }

template <typename T>
T __ldcs(const T* address) {
  return *static_cast<T*>(paramd::emulation::Resolve(address, sizeof(T), alignof(T), false));
}

template <typename T>
void __stcs(T* address, T value) {
  *static_cast<T*>(paramd::emulation::Resolve(address, sizeof(T), alignof(T), true)) = value;
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096);
  return paramd::emulation::LaunchKernel(*config, [=] { kernel(arguments...); });
}

// Not a macro, since cudaLaunchConfig_t has a member of this name.
inline thread_local const dim3& gridDim = paramd::emulation::grid_size;
// NOLINTEND
