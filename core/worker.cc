#include "core/worker.h"

#include "core/headroom.h"

namespace paramd {

Worker::Worker() : thread_(WhenThreadStarts([this] { return std::thread(&Worker::Run, this); })) {}

Worker::Worker(OrInline /*tag*/) {
  try {
    thread_ = std::thread(&Worker::Run, this);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): Post sees to it.
  }
}

Worker::~Worker() {
  if (!thread_.joinable()) return;
  Post(nullptr);
  thread_.join();
}

void Worker::Post(std::function<void()> task) {
  if (!thread_.joinable()) return task();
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
