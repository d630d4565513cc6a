#include "tests/cc/simulation/timeline.h"

namespace paramd::simulation {

void Timeline::RunNext() {
  const auto next = due_.extract(due_.begin());
  now_ = next.key();
  next.mapped()();
}

void Process::After(Duration delay, Action action) {
  timeline_.After(delay, [this, action = std::move(action)]() mutable {
    if (pauses_ > 0) return backlog_.push_back(std::move(action));
    Run(action);
  });
}

void Process::Run(const Action& action) {
  if (alive_) action();
  if (alive_ && after_each_) after_each_();
}

void Process::Pause(Duration duration) {
  ++pauses_;
  timeline_.After(duration, [this] {
    if (--pauses_ > 0) return;
    for (const Action& action : std::exchange(backlog_, {})) Run(action);
  });
}

void Process::Exit() {
  alive_ = false;
  for (const Action& action : std::exchange(at_exit_, {})) action();
}

}  // namespace paramd::simulation
