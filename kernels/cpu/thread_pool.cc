#include "kernels/cpu/thread_pool.h"

#include <algorithm>

namespace paramd::kernels::cpu {

ThreadPool::ThreadPool(int threads) {
  for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { Serve(); });
}

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  work_arrived_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::Run(std::size_t helpers, Call call, const void* work) {
  helpers = std::min(helpers, workers_.size());
  if (helpers == 0) return call(work);

  Launch launch{.call = call, .work = work, .vacancies = helpers};
  std::unique_lock lock(mutex_);
  LinkTo(nullptr) = &launch;
  lock.unlock();
  for (std::size_t i = 0; i < helpers; ++i) work_arrived_.notify_one();

  call(work);

  lock.lock();
  LinkTo(&launch) = launch.next;
  helper_left_.wait(lock, [&] { return launch.helping == 0; });
}

void ThreadPool::Serve() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    Launch* launch = OldestWithVacancy();
    if (launch == nullptr) {
      work_arrived_.wait(lock);
      continue;
    }
    --launch->vacancies;
    ++launch->helping;
    lock.unlock();
    launch->call(launch->work);
    lock.lock();
    launch->vacancies = 0;  // The call returned, so no task is left.
    if (--launch->helping == 0) helper_left_.notify_all();
  }
}

ThreadPool::Launch* ThreadPool::OldestWithVacancy() const {
  Launch* launch = launches_;
  while (launch != nullptr && launch->vacancies == 0) launch = launch->next;
  return launch;
}

ThreadPool::Launch*& ThreadPool::LinkTo(const Launch* launch) {
  Launch** link = &launches_;
  while (*link != launch) link = &(*link)->next;
  return *link;
}

}  // namespace paramd::kernels::cpu
