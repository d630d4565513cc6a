#pragma once

#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels/cpu/threads.h"

namespace paramd::kernels::cpu {

// Idle threads sleep, since trainers share the cores. Several callers may Share at once, and each
// gets help from the threads that become free before its own call ends.
class ThreadPool final : public Threads {
 public:
  // `threads` counts the caller, so 1 (or less) starts no thread.
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() override;

  std::size_t threads() const { return workers_.size() + 1; }

 private:
  // One call of Share. It lives on its caller's stack.
  struct Launch {
    Call call;
    const void* work;
    std::size_t vacancies;
    std::size_t helping = 0;
    Launch* next = nullptr;
  };

  void Run(std::size_t helpers, Call call, const void* work) override;
  void Serve();
  Launch* OldestWithVacancy() const;
  Launch*& LinkTo(const Launch* launch);

  std::mutex mutex_;  // Guards the next four members, and the listed launches.
  std::condition_variable work_arrived_;
  std::condition_variable helper_left_;
  Launch* launches_ = nullptr;  // Oldest first.
  bool stopping_ = false;

  std::vector<std::thread> workers_;
};

}  // namespace paramd::kernels::cpu
