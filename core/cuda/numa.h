#pragma once

namespace paramd::cuda {

// While this lives, the calling thread's new pages come from the NUMA node nearest to the GPU, if
// that has room. A transfer from another node would also cross the link between the sockets. It is
// only a hint, and leaves alone a policy that the user has set, as with numactl.
class NearGpu {
 public:
  explicit NearGpu(int index);
  NearGpu(const NearGpu&) = delete;
  NearGpu& operator=(const NearGpu&) = delete;
  ~NearGpu();

 private:
  bool has_set_policy_ = false;
};

}  // namespace paramd::cuda
