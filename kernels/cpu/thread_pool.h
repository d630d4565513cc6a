#pragma once

#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <thread>
#include <vector>

namespace paramd::kernels::cpu {

// Threads that help callers with their kernels. Idle ones sleep, since trainers share the cores.
// Several threads may call Share at once.
class ThreadPool {
 public:
  // `threads` counts the caller, so 1 (or less) starts no thread.
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls `work()` on this thread, and on up to `helpers` workers that are free before that call
  // ends. Returns when all the calls have. So `work` must claim tasks until none is left, and
  // must not throw. Allocates nothing.
  template <typename Work>
  void Share(std::size_t helpers, const Work& work) {
    Launch launch{.call = [](const void* erased) { (*static_cast<const Work*>(erased))(); },
                  .work = &work,
                  .vacancies = helpers};
    Run(launch);
  }

 private:
  // Lives on its caller's stack.
  struct Launch {
    void (*call)(const void* work);
    const void* work;
    std::size_t vacancies;
    std::size_t helping = 0;
    Launch* next = nullptr;
  };

  void Run(Launch& launch);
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
