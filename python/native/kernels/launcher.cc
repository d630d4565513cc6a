#include "python/native/kernels/launcher.h"

#include <stdexcept>
#include <string>

#include "kernels/cpu/training.h"

#ifdef PARAMD_HAS_CUDA
#include "kernels/cuda/training.h"
#endif

namespace paramd::python {
namespace {

// Runs kernels on torch's own OpenMP threads, which are shared since torch loads its runtime
// globally. They spin for a while after each operation, and would take the cores from a separate
// pool.
class TorchThreads final : public kernels::cpu::Threads {
 public:
  explicit TorchThreads(int count) : count_(count) {}

 private:
  void Run(std::size_t helpers, Call call, const void* work) override {
    // The whole team always runs, since the runtime would end the threads that a smaller team left
    // out.
#pragma omp parallel num_threads(count_) if (helpers > 0 && count_ > 1)
    call(work);
  }

  int count_;
};

#ifdef PARAMD_HAS_CUDA
void Check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  if (error == cudaErrorInvalidValue) {
    throw std::invalid_argument("on a GPU a row may have at most " +
                                std::to_string(kernels::cuda::kMaxWidth) + " elements");
  }
  throw std::runtime_error(std::string("a paramd kernel failed: ") + cudaGetErrorString(error));
}

// Leaves the thread's current GPU, which is torch's too, as it was.
void RunOnGpu(const Launcher::Pass& pass, int gpu, kernels::cuda::Queue queue) {
  int current = 0;
  Check(cudaGetDevice(&current));
  if (current != gpu) Check(cudaSetDevice(gpu));
  const cudaError_t error =
      std::visit([&](const auto& each) { return kernels::cuda::Run(each, queue); }, pass);
  if (current != gpu) Check(cudaSetDevice(current));
  Check(error);
}
#endif

}  // namespace

Launcher Launcher::OnGpu([[maybe_unused]] int gpu, [[maybe_unused]] std::uintptr_t stream) {
#ifdef PARAMD_HAS_CUDA
  int multiprocessors = 0;
  Check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, gpu));
  return {gpu, multiprocessors, stream};
#else
  throw std::runtime_error("paramd was built without CUDA; put nvcc on PATH and build it again");
#endif
}

std::size_t Launcher::NormWorkspace(std::size_t rows, std::size_t width) const {
#ifdef PARAMD_HAS_CUDA
  if (on_gpu()) return kernels::cuda::NormWorkspace(rows, width, {nullptr, processors_});
#endif
  return kernels::cpu::NormWorkspace(rows, width);
}

void Launcher::Run(const Pass& pass) const {
#ifdef PARAMD_HAS_CUDA
  // NOLINTNEXTLINE(performance-no-int-to-ptr): torch gives its streams as integers.
  if (on_gpu()) return RunOnGpu(pass, gpu_, {reinterpret_cast<cudaStream_t>(stream_), processors_});
#endif
  TorchThreads threads(processors_);
  std::visit([&](const auto& each) { kernels::cpu::Run(each, threads); }, pass);
}

}  // namespace paramd::python
