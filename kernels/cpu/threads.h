#pragma once

#include <cstddef>

namespace paramd::kernels::cpu {

// The threads that help a caller with a kernel: a ThreadPool, or the threads of the caller's
// framework.
class Threads {
 public:
  virtual ~Threads() = default;

  // Calls `work()` on this thread and on up to `helpers` others, and returns when all the calls
  // have. Since no helper is guaranteed, `work` must claim tasks until none is left. It must not
  // throw. Share allocates nothing.
  template <typename Work>
  void Share(std::size_t helpers, const Work& work) {
    Run(helpers, [](const void* erased) { (*static_cast<const Work*>(erased))(); }, &work);
  }

 protected:
  using Call = void (*)(const void* work);

  virtual void Run(std::size_t helpers, Call call, const void* work) = 0;
};

}  // namespace paramd::kernels::cpu
