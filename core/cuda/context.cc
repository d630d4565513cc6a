#include "core/cuda/context.h"

#include "core/cuda/driver.h"
#include "core/status.h"

namespace paramd::cuda {
namespace {

// A thread that has never used CUDA reports GPU 0 as current. Restoring that GPU would create a
// context of some hundred MiB on it, so the driver is asked whether the thread has a context.
bool ThreadHasContext() {
  static auto* const kGetCurrent = FindInDriver<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  return kGetCurrent == nullptr || (kGetCurrent(&context) == CUDA_SUCCESS && context != nullptr);
}

}  // namespace

absl::Status ToStatus(cudaError_t error, const std::string& action) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Clears the error, which the next kernel launch would report again.
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kFailedPrecondition,
          absl::StrCat(action, ": ", cudaGetErrorString(error))};
}

// Errors are ignored here, since the next CUDA call reports them.
CurrentGpu::CurrentGpu(int index) {
  if (ThreadHasContext()) cudaGetDevice(&previous_);
  if (previous_ == index) {
    previous_ = -1;
  } else {
    cudaSetDevice(index);
  }
}

CurrentGpu::~CurrentGpu() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

void Context::Note(cudaError_t error) {
  if (error == cudaSuccess) return;
  Note(absl::InternalError(
      absl::StrCat("the GPU ", id().ToString(), " has failed: ", cudaGetErrorString(error))));
}

void Context::Note(const absl::Status& status) {
  const MutexLock lock(mutex_);
  if (status.ok() || !failure_.ok()) return;
  failure_ = status;
  // The callback runs under the lock, so that no other thread sees the failure first.
  if (on_failure_) on_failure_(status);
}

absl::Status Context::failure() const {
  const MutexLock lock(mutex_);
  return failure_;
}

}  // namespace paramd::cuda
