#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "absl/status/status.h"
#include "core/gpu.h"
#include "core/mutex.h"

namespace paramd::cuda {

// "<action>: <CUDA's text>", for a call that leaves the GPU usable when it fails.
absl::Status ToStatus(cudaError_t error, const std::string& action);

// Makes a GPU the calling thread's current one, for a scope.
class CurrentGpu {
 public:
  explicit CurrentGpu(int index);
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu();

 private:
  int previous_ = -1;  // None to go back to.
};

// What one GPU's buffers, streams and events share. Thread-safe.
class Context {
 public:
  Context(int index, int multiprocessors, OnGpuFailure on_failure)
      : index_(index), multiprocessors_(multiprocessors), on_failure_(std::move(on_failure)) {}

  DeviceId id() const { return {DeviceId::Kind::kCuda, index_}; }
  int multiprocessors() const { return multiprocessors_; }
  [[nodiscard]] CurrentGpu MakeCurrent() const { return CurrentGpu(index_); }

  // Takes the result of queueing or awaiting work. Later work may depend on what was lost, so the
  // first failure stands for good.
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
