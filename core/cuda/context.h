#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "absl/status/status.h"
#include "core/gpu.h"
#include "core/mutex.h"

namespace paramd::cuda {

// Returns an error "<action>: <CUDA's text>". Use it for calls whose failure leaves the GPU usable.
absl::Status ToStatus(cudaError_t error, const std::string& action);

// Makes a GPU the calling thread's current one, for a scope.
class CurrentGpu {
 public:
  explicit CurrentGpu(int index);
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu();

 private:
  int previous_ = -1;  // The GPU to restore, or -1 for none.
};

// What one GPU's buffers, streams and events share. Thread-safe.
class Context {
 public:
  Context(int index, int multiprocessors, OnGpuFailure on_failure)
      : index_(index), multiprocessors_(multiprocessors), on_failure_(std::move(on_failure)) {}

  DeviceId id() const { return {DeviceId::Kind::kCuda, index_}; }
  int multiprocessors() const { return multiprocessors_; }
  [[nodiscard]] CurrentGpu MakeCurrent() const { return CurrentGpu(index_); }

  // Records the result of queueing or awaiting work. The first failure is permanent, since later
  // work may depend on what was lost.
  void Note(cudaError_t error);
  void Note(const absl::Status& status);
  absl::Status failure() const;

 private:
  const int index_;
  const int multiprocessors_;
  const OnGpuFailure on_failure_;

  mutable Mutex mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace paramd::cuda
