#include "server/coordinator/disk_queue.h"

#include <algorithm>

namespace paramd::server {

void DiskQueue::Add(Work work, Seconds now) {
  waiting_.push_back(std::move(work));
  StartWhatCan(now);
}

void DiskQueue::OnDone(std::uint64_t id, Seconds now) {
  running_.extract(id).mapped().work.done();
  StartWhatCan(now);
}

bool DiskQueue::IsStuckSince(const std::string& job, Seconds moment) const {
  bool all_are_stuck = !running_.empty();
  for (const auto& [id, running] : running_) {
    const bool is_stuck = running.began < moment;
    if (is_stuck && (job.empty() || running.work.job == job)) return true;
    all_are_stuck &= is_stuck;
  }
  return all_are_stuck && std::ranges::find(waiting_, job, &Work::job) != waiting_.end();
}

void DiskQueue::StartWhatCan(Seconds now) {
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    if (running_.size() == Effects::kDiskThreads || IsRunning("")) return;
    if (next->job.empty() && !running_.empty()) return;
    if (IsRunning(next->job)) {
      ++next;
      continue;
    }
    effects_.UseDisk(++last_id_, std::move(next->run));
    running_.emplace(last_id_, Running{std::move(*next), now});
    next = waiting_.erase(next);
  }
}

bool DiskQueue::IsRunning(const std::string& job) const {
  return std::ranges::any_of(running_,
                             [&](const auto& entry) { return entry.second.work.job == job; });
}

}  // namespace paramd::server
