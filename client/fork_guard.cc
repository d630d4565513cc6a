#include "client/fork_guard.h"

#include <unistd.h>

#include "core/status.h"

namespace paramd::client {

absl::Status CheckNotForked() {
  static const pid_t kFirstCaller = getpid();
  if (getpid() == kFirstCaller) return absl::OkStatus();
  return FailedPrecondition(
      "this process was forked from one that had used paramd, so it cannot; keep weights out of "
      "DataLoader workers, and start trainers with the 'spawn' method");
}

}  // namespace paramd::client
