// Stands in for paramd::gpu in a build without CUDA.
#include "core/gpu.h"
#include "core/status.h"

namespace paramd {

// NOLINTNEXTLINE(performance-unnecessary-value-param): the signature is the real one's.
absl::StatusOr<std::shared_ptr<Gpu>> OpenGpu(int index, OnGpuFailure /*on_failure*/) {
  return FailedPrecondition("cannot use cuda:", index,
                            ": paramd was built without CUDA; put nvcc on PATH and build it again");
}

bool IsGpuExclusive(int /*index*/) { return false; }

}  // namespace paramd
