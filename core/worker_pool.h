#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "core/mutex.h"

namespace paramd {

// Threads that run tasks side by side, each on the first thread that is free. Thread-safe.
class WorkerPool {
 public:
  explicit WorkerPool(std::size_t threads);
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;
  // Runs the tasks that are left, and those that they post.
  ~WorkerPool();

  void Post(std::function<void()> task);

 private:
  // Returns an empty function once the pool is ending and no task is left.
  std::function<void()> Next();

  Mutex mutex_;
  CondVar posted_;
  bool ending_ ABSL_GUARDED_BY(mutex_) = false;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::thread> threads_;
};

}  // namespace paramd
