#include "core/cuda/numa.h"

#include <cuda_runtime_api.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

#include "core/cuda/context.h"

namespace paramd::cuda {

NearGpu::NearGpu(int index) {
  constexpr int kMaskBits = 64;
  int node = -1;
  int policy = -1;
  if (!ToStatus(cudaDeviceGetAttribute(&node, cudaDevAttrHostNumaId, index), "").ok() || node < 0 ||
      node >= kMaskBits || syscall(SYS_get_mempolicy, &policy, nullptr, 0L, nullptr, 0L) != 0 ||
      policy != MPOL_DEFAULT) {
    return;
  }
  const std::uint64_t mask = std::uint64_t{1} << node;
  // Linux reads one bit fewer than it is told.
  has_set_policy_ = syscall(SYS_set_mempolicy, MPOL_PREFERRED, &mask, kMaskBits + 1L) == 0;
}

NearGpu::~NearGpu() {
  if (has_set_policy_) syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0L);
}

}  // namespace paramd::cuda
