#include "core/worker.h"

namespace paramd {

Worker::~Worker() {
  Post(nullptr);
  thread_.join();
}

void Worker::Post(std::function<void()> task) {
  const MutexLock lock(mutex_);
  tasks_.push_back(std::move(task));
  posted_.NotifyAll();
}

void Worker::Run() {
  while (const std::function<void()> task = Next()) task();
}

std::function<void()> Worker::Next() {
  const MutexLock lock(mutex_);
  while (tasks_.empty()) posted_.Wait(mutex_);
  std::function<void()> task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

}  // namespace paramd
