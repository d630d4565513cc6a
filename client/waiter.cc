#include "client/waiter.h"

#include <algorithm>
#include <thread>

#include "core/status.h"

namespace paramd::client {

using namespace std::chrono_literals;

absl::Status Waiter::Wait(const Poll& poll) const {
  const auto start = std::chrono::steady_clock::now();
  for (std::chrono::seconds next_notice = 30s;;) {
    if (std::optional<absl::Status> outcome = poll(50ms)) return *std::move(outcome);
    if (patience_.interrupt) RETURN_IF_ERROR(patience_.interrupt());
    const auto waited = std::chrono::steady_clock::now() - start;
    const auto seconds = std::chrono::round<std::chrono::seconds>(waited).count();
    if (waited >= patience_.timeout) {
      return DeadlineExceeded("gave up after ", seconds, " s: ", blocker_());
    }
    if (waited >= next_notice) {
      Notice(absl::StrCat("still waiting after ", seconds, " s: ", blocker_()));
      next_notice *= 2;
    }
  }
}

absl::Status Waiter::Wait(const transport::Completion& completion) const {
  return Wait([&](std::chrono::milliseconds longest) { return completion.Poll(longest); });
}

absl::Status Waiter::Wait(const Pending& pending) const {
  for (const transport::Completion& completion : pending) RETURN_IF_ERROR(Wait(completion));
  return absl::OkStatus();
}

// An event is polled, since a GPU's stream may be stuck, and its own wait cannot be interrupted.
absl::Status Waiter::Wait(const Event& event) const {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  return Wait([&](std::chrono::milliseconds longest) -> std::optional<absl::Status> {
    for (const Clock::time_point end = Clock::now() + longest; !event.Reached();) {
      const Clock::time_point now = Clock::now();
      if (now >= end) return std::nullopt;
      std::this_thread::sleep_for(std::clamp<Clock::duration>((now - start) / 64, 10us, 5ms));
    }
    return event.Wait();
  });
}

absl::StatusOr<Waiter::Turn> Waiter::Lock(std::timed_mutex& mutex) const {
  Turn turn(mutex, std::defer_lock);
  RETURN_IF_ERROR(Wait([&](std::chrono::milliseconds longest) {
    return turn.try_lock_for(longest) ? std::optional(absl::OkStatus()) : std::nullopt;
  }));
  return turn;
}

void Waiter::Notice(const std::string& message) const {
  if (patience_.notice) patience_.notice(message);
}

}  // namespace paramd::client
