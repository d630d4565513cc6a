// Makes the C library's calls on files fail. It also skips syncs, since no test here cuts the
// power.
#pragma once

#include <cstdint>
#include <functional>

namespace paramd::simulation {

enum class DiskCall : std::uint8_t {
  kGrow,    // It needs free space: a write, or a new directory.
  kChange,  // A rename or a removal.
  kFlush,   // A sync, or the closing of a file that was open for writing.
  kRead,
};

// While it lives, each such call on this thread first asks `error_for`, and fails with that errno
// unless it is 0.
class FailingDisk {
 public:
  using Rule = std::function<int(DiskCall)>;

  explicit FailingDisk(Rule error_for);
  FailingDisk(const FailingDisk&) = delete;
  FailingDisk& operator=(const FailingDisk&) = delete;
  ~FailingDisk();

  static Rule Full();
  static Rule ReadOnly();
  // Fails one call: the first that is not a read, after `calls` others.
  static Rule OnceAfter(int calls);

 private:
  const Rule error_for_;
};

}  // namespace paramd::simulation
