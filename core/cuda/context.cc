#include "core/cuda/context.h"

#include "core/status.h"

namespace paramd::cuda {
namespace {

// A thread that has never used CUDA reports GPU 0 as current. Going "back" there would create a
// context on that GPU, at the cost of some hundred MiB, so the driver is asked instead.
bool ThreadHasContext() {
  using GetCurrent = int (*)(void** context);
  static const auto kGetCurrent = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<GetCurrent>(function);
  }();
  void* context = nullptr;
  return kGetCurrent == nullptr || (kGetCurrent(&context) == 0 && context != nullptr);
}

}  // namespace

absl::Status ToStatus(cudaError_t error, const std::string& action) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Or the next launch would report it again.
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kFailedPrecondition,
          absl::StrCat(action, ": ", cudaGetErrorString(error))};
}

// A failure here shows in the call that follows.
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
  if (on_failure_) on_failure_(status);  // Under the lock, so that no other thread sees it first.
}

absl::Status Context::failure() const {
  const MutexLock lock(mutex_);
  return failure_;
}

}  // namespace paramd::cuda
