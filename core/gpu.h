// GPUs, without CUDA's headers. A program that calls OpenGpu links paramd::gpu.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "core/device.h"

namespace paramd {

// No call changes the calling thread's current GPU.
class Gpu : public Device {
 public:
  // How much was free when the GPU was opened.
  virtual std::uint64_t free_bytes() const = 0;

  // Returns a handle by which another process on this host can map `memory`, which must be one
  // whole allocation.
  virtual absl::StatusOr<std::string> Export(const Buffer& memory) = 0;
  virtual absl::StatusOr<Buffer> Import(const std::string& handle, std::size_t bytes) = 0;

  // Wraps a cudaStream_t of this GPU. The caller owns it, and must keep it alive as long as the
  // result.
  virtual std::unique_ptr<Stream> BorrowStream(void* native) = 0;
};

// Called once, on any thread, when a GPU fails, and before any call reports that. It must not use
// the GPU, whose memory is lost; only a new process can use it again.
using OnGpuFailure = std::function<void(const absl::Status&)>;

// An error says what is missing: the GPU, the driver, or CUDA in this build.
absl::StatusOr<std::shared_ptr<Gpu>> OpenGpu(int index, OnGpuFailure on_failure = nullptr);

}  // namespace paramd
