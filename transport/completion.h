#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "core/device.h"
#include "core/mutex.h"

namespace paramd::transport {

// The outcome of work that goes on in the background. Copies share it. Thread-safe.
class Completion {
 public:
  // The work is done once Finish has been called `parts` times.
  explicit Completion(std::size_t parts = 0) : state_(std::make_shared<State>(parts)) {}

  // The first error of any part is the outcome.
  void Finish(const absl::Status& status, Event queued_work = {}) const {
    const MutexLock lock(state_->mutex);
    if (queued_work.state() != nullptr) state_->queued_work.push_back(std::move(queued_work));
    state_->status.Update(status);
    if (--state_->parts == 0) state_->done.NotifyAll();
  }

  // Waits for at most `longest`, and returns the outcome if there is one.
  std::optional<absl::Status> Poll(std::chrono::milliseconds longest = {}) const {
    const MutexLock lock(state_->mutex);
    if (state_->parts > 0 && longest.count() > 0) state_->done.WaitFor(state_->mutex, longest);
    if (state_->parts > 0) return std::nullopt;
    return state_->status;
  }

  // Waits without a deadline. That is safe for a link's work, which fails if the peer goes silent.
  absl::Status Wait() const {
    const MutexLock lock(state_->mutex);
    while (state_->parts > 0) state_->done.Wait(state_->mutex);
    return state_->status;
  }

  // What finished parts have left on a GPU's streams. Only Link::Pull leaves any.
  std::vector<Event> queued_work() const {
    const MutexLock lock(state_->mutex);
    return state_->queued_work;
  }

 private:
  struct State {
    explicit State(std::size_t count) : parts(count) {}

    Mutex mutex;
    CondVar done;
    std::size_t parts ABSL_GUARDED_BY(mutex);
    absl::Status status ABSL_GUARDED_BY(mutex);
    std::vector<Event> queued_work ABSL_GUARDED_BY(mutex);
  };

  std::shared_ptr<State> state_;
};

}  // namespace paramd::transport
