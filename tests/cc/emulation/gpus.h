// The emulated GPUs: the part of the CUDA runtime that paramd uses, as strict as CUDA's rules
// allow.
//
// Queued work runs only when something waits for it. GPU memory faults when the host touches it.
// Kernels reach only their own GPU's memory and pinned host memory, within bounds and aligned.
// There are eight GPUs, and tests avoid the first, so that a call made on the wrong one fails.
//
// $EMULATED_GPU_MIB sets their size. While the file $EMULATED_GPU_FAULT exists, waits fail.
// While $EMULATED_GPU_NO_EXPORT is set, the driver refuses to create memory that has a descriptor.
// While $EMULATED_GPU_NO_PEERS is set, no GPU can map another's memory. If $EMULATED_GPU_EXCLUSIVE
// names a folder, only one of the processes that share it can use each GPU.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

namespace paramd::emulation {

inline constexpr int kGpuCount = 8;

// Returns the calling thread's current GPU.
int CurrentGpu();

// Returns the result of a wait, which is an error while a fault is being injected.
cudaError_t WaitResult();

// Ends the process. It is for misuse that would be undefined behaviour on a GPU.
[[noreturn]] void Die(const std::string& misuse);

}  // namespace paramd::emulation
