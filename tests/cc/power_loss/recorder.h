#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "absl/functional/function_ref.h"
#include "tests/cc/power_loss/disk_history.h"

namespace paramd::test {

struct DiskFaults {
  // Whether a sync of this path is acknowledged and then ignored.
  std::function<bool(const std::filesystem::path&)> ignores_sync;
  // The writer is killed as it asks for this sync, counted from 0. What it wrote stays cached.
  std::optional<int> kill_at_sync;
};

// While it lives, the process's writes and syncs go into `history`. There is one at a time, and
// only one thread may write meanwhile.
class Recorder {
 public:
  Recorder(DiskHistory& history, DiskFaults faults);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder();

  // From a kill until Revive, every write, rename, removal and sync fails.
  bool killed() const { return killed_; }
  void Revive() { killed_ = false; }

  // system_calls.cc calls these, and returns their results. No sync reaches the real disk, even
  // without a recorder, since that would only take time.
  static ssize_t OnChange(absl::FunctionRef<ssize_t()> change);
  static int OnSync(int fd);

 private:
  DiskHistory& history_;
  const DiskFaults faults_;
  int syncs_ = 0;
  bool killed_ = false;
};

}  // namespace paramd::test
