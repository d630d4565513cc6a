#include "client/fork_guard.h"

#include <grpc/grpc.h>
#include <pthread.h>

#include <atomic>

#include "core/status.h"

namespace paramd::client {
namespace {

std::atomic<bool> grpc_running_at_fork = false;
std::atomic<bool> inherited_grpc = false;

}  // namespace

absl::Status CheckNotForked() {
  [[maybe_unused]] static const int kRegistered =
      pthread_atfork([] { grpc_running_at_fork = inherited_grpc || grpc_is_initialized() != 0; },
                     nullptr, [] { inherited_grpc = grpc_running_at_fork.load(); });
  if (!inherited_grpc) return absl::OkStatus();
  return FailedPrecondition(
      "this process was forked from one that was attached to a job, so it cannot use paramd; keep "
      "weights out of DataLoader workers, and start trainers with the 'spawn' method");
}

}  // namespace paramd::client
