#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <string>

#include "server/coordinator/effects.h"
#include "server/coordinator/settings.h"

namespace paramd::server {

// Orders the coordinator's work on the snapshot directory. Each job's work runs in order, in
// parallel with other jobs'. Work with an empty job name concerns the whole directory, and runs
// alone.
class DiskQueue {
 public:
  struct Work {
    std::string job;
    std::function<void(const snapshot::Store&)> run;  // Runs off the coordinator's thread.
    std::function<void()> done;
  };

  explicit DiskQueue(Effects& effects) : effects_(effects) {}

  void Add(Work work, Seconds now);
  void OnDone(std::uint64_t id, Seconds now);

  // Whether `job` has running work that began before `moment`, or has queued work while all running
  // work is that old. An empty name asks about every job.
  bool IsStuckSince(const std::string& job, Seconds moment) const;

 private:
  struct Running {
    Work work;
    Seconds began;
  };

  void StartWhatCan(Seconds now);
  bool IsRunning(const std::string& job) const;

  Effects& effects_;
  std::list<Work> waiting_;
  std::map<std::uint64_t, Running> running_;  // By id.
  std::uint64_t last_id_ = 0;
};

}  // namespace paramd::server
