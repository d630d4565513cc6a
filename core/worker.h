#pragma once

#include <deque>
#include <functional>
#include <thread>

#include "core/mutex.h"

namespace paramd {

// A thread that runs tasks in the order posted. Thread-safe.
class Worker {
 public:
  // If no thread can start, this waits or throws; see WhenThreadStarts.
  Worker();
  // With this tag, Post runs each task itself if no thread could start.
  struct OrInline {};
  explicit Worker(OrInline /*tag*/);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  // Runs the tasks that are left.
  ~Worker();

  void Post(std::function<void()> task);

 private:
  void Run();
  std::function<void()> Next();

  Mutex mutex_;
  CondVar posted_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace paramd
