#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <string>

#include "server/coordinator/effects.h"
#include "server/coordinator/settings.h"

namespace paramd::server {

// Orders the coordinator's work on the snapshot directory. One job's runs in order, and beside that
// of other jobs. Work for no job, whose name is empty, runs alone.
class DiskQueue {
 public:
  struct Work {
    std::string job;
    std::function<void(const snapshot::Store&)> run;  // Off the coordinator's thread.
    std::function<void()> done;
  };

  explicit DiskQueue(Effects& effects) : effects_(effects) {}

  void Add(Work work, Seconds now);
  void OnDone(std::uint64_t id, Seconds now);

  // Whether the job has work that began before `moment`, or that waits only for such work. An empty
  // name asks about any job.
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
