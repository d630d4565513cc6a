// GPUs, without CUDA's headers. A program that calls OpenGpu links paramd::gpu.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "core/device.h"

namespace paramd {

// No call changes the calling thread's current GPU.
class Gpu : public Device {
 public:
  // How much was free when the GPU was opened.
  virtual std::uint64_t free_bytes() const = 0;

  // Maps the GPU arena of `bytes` whose `export_fd` this is. It fails unless the arena lies on this
  // GPU, or on one that this GPU has peer access to, which the result's view names. The memory
  // outlives its exporter. Dropping it first waits for all of the process's work on this GPU.
  virtual absl::StatusOr<Buffer> Import(int fd, std::size_t bytes, Access access) = 0;

  // Wraps a cudaStream_t of this GPU. The caller owns it, and must keep it alive as long as the
  // result.
  virtual std::unique_ptr<Stream> BorrowStream(void* native) = 0;
};

// Called once, on any thread, when a GPU fails, and before any call reports that. It must not use
// the GPU, whose memory is lost; only a new process can use it again.
using OnGpuFailure = std::function<void(const absl::Status&)>;

// An error says what is missing: the GPU, the driver, or CUDA in this build.
absl::StatusOr<std::shared_ptr<Gpu>> OpenGpu(int index, OnGpuFailure on_failure = nullptr);

// Whether only one process at a time may use the GPU. Asking does not count as using it.
bool IsGpuExclusive(int index);

}  // namespace paramd
