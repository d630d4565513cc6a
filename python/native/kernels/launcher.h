#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

#include "kernels/training.h"

namespace paramd::python {

// Runs kernels where torch would run its own: on its OpenMP threads, or on its current stream.
// Failures are exceptions.
class Launcher {
 public:
  using Pass = std::variant<kernels::NormForward, kernels::NormBackward, kernels::GluForward,
                            kernels::GluBackward, kernels::Rope, kernels::CrossEntropyForward,
                            kernels::CrossEntropyBackward>;

  static Launcher OnCpu(int threads) { return {kNoGpu, threads, 0}; }
  static Launcher OnGpu(int gpu, std::uintptr_t stream);

  bool on_gpu() const { return gpu_ != kNoGpu; }
  int gpu() const { return gpu_; }

  std::size_t NormWorkspace(std::size_t rows, std::size_t width) const;
  void Run(const Pass& pass) const;

 private:
  static constexpr int kNoGpu = -1;

  Launcher(int gpu, int processors, std::uintptr_t stream)
      : gpu_(gpu), processors_(processors), stream_(stream) {}

  int gpu_;
  int processors_;  // Threads, or the GPU's multiprocessors.
  std::uintptr_t stream_;
};

}  // namespace paramd::python
