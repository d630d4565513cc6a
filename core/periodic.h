#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace paramd {

// Returns false, at once, if a stop is requested.
inline bool SleepUnlessStopped(std::chrono::milliseconds pause, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any stopped;
  return !stopped.wait_for(lock, stop, pause, [&] { return stop.stop_requested(); });
}

// A thread that runs `task` after each `pause`, until the result is destroyed.
inline std::jthread RunPeriodically(std::chrono::milliseconds pause, std::function<void()> task) {
  return std::jthread([pause, task = std::move(task)](const std::stop_token& stop) {
    while (SleepUnlessStopped(pause, stop)) task();
  });
}

}  // namespace paramd
