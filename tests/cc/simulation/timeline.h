// Virtual time and chance: the only sources of order in a run.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <utility>
#include <vector>

namespace paramd::simulation {

using Duration = std::chrono::microseconds;
using Action = std::function<void()>;

// Avoids the standard distributions, whose results differ between libraries.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  std::uint64_t Bits() { return engine_(); }
  std::uint32_t Below(std::size_t bound) { return static_cast<std::uint32_t>(Bits() % bound); }
  bool OneIn(std::size_t odds) { return Below(odds) == 0; }
  Duration Between(Duration least, Duration most) {
    return least + Duration(Below((most - least).count() + 1));
  }
  template <typename Choices>
  auto& Pick(const Choices& choices) {
    return choices[Below(choices.size())];
  }

 private:
  std::mt19937_64 engine_;
};

// The event queue. Actions that are due at the same time run in the order they were added.
class Timeline {
 public:
  Duration now() const { return now_; }
  void After(Duration delay, Action action) { due_.emplace(now_ + delay, std::move(action)); }
  // Runs the next action. The queue must not be empty.
  void RunNext();

 private:
  Duration now_{};
  std::multimap<Duration, Action> due_;
};

// Something that can be paused and killed. Its actions wait while it is paused, and are dropped
// once it has exited. Like all parts of a run, it outlives the run's last action, even when dead.
class Process {
 public:
  Process(Timeline& timeline, std::string name) : timeline_(timeline), name_(std::move(name)) {}

  const std::string& name() const { return name_; }
  bool alive() const { return alive_; }

  void After(Duration delay, Action action);
  // Runs `action` after each of the process's other actions.
  void AfterEach(Action action) { after_each_ = std::move(action); }
  void AtExit(Action action) { at_exit_.push_back(std::move(action)); }

  void Pause(Duration duration);
  // Like Pause, but meanwhile its memory cannot be read either.
  void CutOff(Duration duration) {
    cut_off_until_ = timeline_.now() + duration;
    Pause(duration);
  }
  bool is_cut_off() const { return timeline_.now() < cut_off_until_; }
  void Exit();

 private:
  void Run(const Action& action);

  Timeline& timeline_;
  const std::string name_;
  bool alive_ = true;
  int pauses_ = 0;
  Duration cut_off_until_{};
  std::deque<Action> backlog_;
  Action after_each_;
  std::vector<Action> at_exit_;
};

}  // namespace paramd::simulation
