#pragma once

#include <cuda_runtime_api.h>

#include <functional>

namespace paramd::emulation {

// Returns false if it cannot finish yet, and is then called again.
using Task = std::function<bool()>;

// Fails unless the stream is the current GPU's.
cudaError_t Enqueue(cudaStream_t stream, Task task);

}  // namespace paramd::emulation
