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
class Lane {
 public:
  using Done = std::function<void(const absl::Status&)>;

  struct Operation {
    const char* phase;  // For status.
    Task task;
    Done done;        // If set, called exactly once.
    PeerId peer = 0;  // The trainer that it waits for, if any.
    std::optional<Time> started;
  };

  void Enqueue(Operation operation) { operations_.push_back(std::move(operation)); }
  // Only before the first has started.
  void EnqueueFirst(Operation operation) { operations_.push_front(std::move(operation)); }

  // Runs as far as it can. True if an operation ended.
  bool Run(Time now);
  // Ends them all, wherever they wait.
  void Cancel(const absl::Status& reason);

  bool idle() const { return operations_.empty(); }
  std::size_t size() const { return operations_.size(); }
  const Operation& current() const { return operations_.front(); }

 private:
  std::list<Operation> operations_;
};

}  // namespace paramd::server
