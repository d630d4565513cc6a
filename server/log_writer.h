#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <string>

#include "core/limits.h"
#include "core/mutex.h"

namespace paramd::server {

// Writes lines to standard error on its own thread, so that a stalled reader blocks nobody. The
// thread may be stuck when the process ends, so a writer is never destroyed. Thread-safe.
class LogWriter {
 public:
  static constexpr std::size_t kMaxPendingBytes = 4 * kMiB;

  // `describe_gap` returns the line that reports a number of dropped lines.
  explicit LogWriter(std::function<std::string(std::uint64_t)> describe_gap);
  ~LogWriter() = delete;

  // Past kMaxPendingBytes, the oldest lines are dropped.
  void Write(std::string line);

  // Returns when all lines are written, or after a second.
  void Flush();

 private:
  void Run();

  const std::function<std::string(std::uint64_t)> describe_gap_;
  Mutex mutex_;
  CondVar changed_;
  std::deque<std::string> pending_ ABSL_GUARDED_BY(mutex_);
  std::size_t pending_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::uint64_t dropped_ ABSL_GUARDED_BY(mutex_) = 0;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace paramd::server
