#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <list>
#include <optional>

#include "server/coordinator/effects.h"
#include "server/coordinator/task.h"

namespace paramd::server {

using Time = std::chrono::system_clock::time_point;

// Operations that run one at a time, in order.
class OperationQueue {
 public:
  using Done = std::function<void(const absl::Status&)>;

  struct Operation {
    const char* phase;  // The name that the job's status shows.
    Task task;
    Done done;        // If set, called exactly once.
    PeerId peer = 0;  // The trainer that the operation waits for, if any.
    std::optional<Time> started;
  };

  void Enqueue(Operation operation) { operations_.push_back(std::move(operation)); }
  // Must not be called once the first operation has started.
  void EnqueueFirst(Operation operation) { operations_.push_front(std::move(operation)); }

  // Runs operations until one has to wait. Returns true if any ended.
  bool Run(Time now);
  // Ends every operation with `reason`, wherever it is waiting.
  void Cancel(const absl::Status& reason);

  bool idle() const { return operations_.empty(); }
  std::size_t size() const { return operations_.size(); }
  const Operation& current() const { return operations_.front(); }

 private:
  std::list<Operation> operations_;
};

}  // namespace paramd::server
