#pragma once

#include <chrono>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/patience.h"
#include "transport/completion.h"

namespace paramd::client {

// Work that is done when all of its completions are.
using Pending = std::vector<transport::Completion>;

// Waits as a Patience says: it can be interrupted, times out, and reports long waits. Thread-safe.
class Waiter {
 public:
  // Waits for at most the given time, and returns the outcome if there is one by then.
  using Poll = std::function<std::optional<absl::Status>(std::chrono::milliseconds)>;

  // `blocker` describes whom a long wait is for.
  Waiter(Patience patience, std::function<std::string()> blocker)
      : patience_(std::move(patience)), blocker_(std::move(blocker)) {}

  absl::Status Wait(const Poll& poll) const;
  absl::Status Wait(const transport::Completion& completion) const;
  absl::Status Wait(const Pending& pending) const;
  absl::Status Wait(const Event& event) const;

  using Turn = std::unique_lock<std::timed_mutex>;
  absl::StatusOr<Turn> Lock(std::timed_mutex& mutex) const;

  void Notice(const std::string& message) const;

 private:
  Patience patience_;
  std::function<std::string()> blocker_;
};

}  // namespace paramd::client
