// Stands in for CUDA's header of this name, so that a host compiler can build kernel source. Each
// CUDA thread is a fiber, and ThreadSanitizer can see a missing __syncthreads.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>

// NOLINTBEGIN: the names are CUDA's.
#undef __shared__
#undef __launch_bounds__
#define __shared__ static  // Blocks run one at a time.
#define __launch_bounds__(...)

namespace paramd::emulation {

uint3 ThreadIndex();
uint3 BlockIndex();
extern dim3 grid_size;

cudaError_t LaunchKernel(const cudaLaunchConfig_t& config, std::function<void()> thread);
void SyncThreads();
// Offers `value` to the thread's warp, and returns the value of lane (own number XOR `flips`).
std::uint32_t Shuffle(std::uint32_t value, unsigned flips);

// Returns where the bytes really are. Ends the process unless the running kernel may make this
// access.
void* Resolve(const void* address, std::size_t bytes, std::size_t alignment, bool writes);

}  // namespace paramd::emulation

#define threadIdx (::paramd::emulation::ThreadIndex())
#define blockIdx (::paramd::emulation::BlockIndex())

inline void __syncthreads() { paramd::emulation::SyncThreads(); }

// Only a killed process's successor depends on this order, so stopping the compiler is enough.
inline void __threadfence_system() { std::atomic_signal_fence(std::memory_order_seq_cst); }

template <typename T>
T __ldcs(const T* address) {
  return *static_cast<T*>(paramd::emulation::Resolve(address, sizeof(T), alignof(T), false));
}

template <typename T>
void __stcs(T* address, T value) {
  *static_cast<T*>(paramd::emulation::Resolve(address, sizeof(T), alignof(T), true)) = value;
}

template <typename T>
T __ldca(const T* address) {
  return __ldcs(address);
}

template <typename T>
void __stwb(T* address, T value) {
  __stcs(address, value);
}

template <typename T>
void __stwt(T* address, T value) {
  __stcs(address, value);
}

template <typename T>
T __shfl_xor_sync(unsigned /*every lane*/, T value, int flips) {
  auto words = std::bit_cast<std::array<std::uint32_t, sizeof(T) / 4>>(value);
  for (std::uint32_t& word : words) word = paramd::emulation::Shuffle(word, flips);
  return std::bit_cast<T>(words);
}

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf  // The C library has a function of that name.

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096);
  return paramd::emulation::LaunchKernel(*config, [=] { kernel(arguments...); });
}

// Not a macro, since cudaLaunchConfig_t has a member of this name.
inline const dim3& gridDim = paramd::emulation::grid_size;
// NOLINTEND
