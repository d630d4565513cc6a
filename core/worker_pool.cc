#include "core/worker_pool.h"

namespace paramd {

WorkerPool::WorkerPool(std::size_t threads) {
  while (threads_.size() < threads) {
    threads_.emplace_back([this] {
      while (const std::function<void()> task = Next()) task();
    });
  }
}

WorkerPool::~WorkerPool() {
  {
    const MutexLock lock(mutex_);
    ending_ = true;
    posted_.NotifyAll();
  }
  for (std::thread& thread : threads_) thread.join();
}

void WorkerPool::Post(std::function<void()> task) {
  const MutexLock lock(mutex_);
  tasks_.push_back(std::move(task));
  posted_.NotifyAll();
}

std::function<void()> WorkerPool::Next() {
  const MutexLock lock(mutex_);
  while (tasks_.empty() && !ending_) posted_.Wait(mutex_);
  if (tasks_.empty()) return nullptr;
  std::function<void()> task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

}  // namespace paramd
