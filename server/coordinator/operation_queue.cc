#include "server/coordinator/operation_queue.h"

namespace paramd::server {

bool OperationQueue::Run(Time now) {
  bool any_ended = false;
  for (; !operations_.empty(); operations_.pop_front()) {
    Operation& first = operations_.front();
    if (!first.started) first.started = now;
    if (!first.task.Poll()) break;
    if (first.done) first.done(first.task.result());
    any_ended = true;
  }
  return any_ended;
}

void OperationQueue::Cancel(const absl::Status& reason) {
  for (const Operation& operation : std::exchange(operations_, {})) {
    if (operation.done) operation.done(reason);
  }
}

}  // namespace paramd::server
