#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "server/coordinator/effects.h"
#include "server/coordinator/lane.h"
#include "server/coordinator/round.h"
#include "server/coordinator/settings.h"
#include "server/coordinator/task.h"

namespace paramd::server {

class Job;

// What a job's operations can use: the shards, the disk, the time and random numbers.
class Cluster {
 public:
  struct Member {
    v1::ShardMessage::Hello hello;
    bool leaving = false;
    bool dismissed = false;
  };

  Cluster(Effects& effects, const Settings& settings, std::uint64_t seed)
      : size(settings.shards), effects_(effects), settings_(settings), random_(seed) {}

  Effects& effects() { return effects_; }
  const Settings& settings() const { return settings_; }
  std::uint64_t Random() { return random_(); }
  std::uint64_t NewId() { return ++last_id_; }

  void SetTime(Time now);
  Time now() const { return now_; }
  // The clock of all deadlines. It stands still while the coordinator does, and when the date is
  // set, so that neither makes everyone else look late.
  Seconds uptime() const { return uptime_; }

  // Those of the first `count` that have not joined.
  std::vector<std::uint32_t> MissingShards(std::uint32_t count) const;

  // Sends to every shard, and wants no answer.
  void Tell(const v1::Command& command);

  // Sends each shard its command, and ends with the first error once all have answered.
  Task AskEach(std::string job, std::vector<v1::Command> commands, Answers* answers = nullptr);
  Task Ask(const std::string& job, const v1::Command& command, Answers* answers = nullptr);

  // Stores what `work` returns for the snapshot directory in `result`. `work` may outlive the task.
  template <typename Result>
  Task OnDisk(std::function<Result(const snapshot::Store&)> work, Result& result) {
    const auto outcome = std::make_shared<Result>();
    const std::uint64_t id =
        UseDisk([work, outcome](const snapshot::Store& store) { *outcome = work(store); });
    co_await Until([&] { return disk_done_ >= id; });
    result = std::move(*outcome);
    co_return StatusOf(result);
  }
  Task OnDisk(std::function<absl::Status(const snapshot::Store&)> work);
  // Fails while some such work is overdue.
  absl::Status CheckDiskAnswers() const;

  void OnDiskDone(std::uint64_t id);

  std::uint32_t size;
  std::map<std::uint32_t, Member> members;  // By index. Those from `size` on are spares.
  std::map<std::uint64_t, Round*> rounds;   // By command id.
  std::map<std::string, Job*> jobs;         // By name. Each adds and removes itself.
  v1::Epoch epoch;

 private:
  static absl::Status StatusOf(const absl::Status& status) { return status; }
  template <typename T>
  static absl::Status StatusOf(const absl::StatusOr<T>& result) {
    return result.status();
  }

  std::uint64_t UseDisk(std::function<void(const snapshot::Store&)> work);

  Effects& effects_;
  const Settings settings_;
  std::mt19937_64 random_;
  Time now_;
  Seconds uptime_{};
  std::uint64_t last_id_ = 0;
  std::uint64_t disk_asked_ = 0;
  std::uint64_t disk_done_ = 0;
  Seconds disk_work_began_{};
};

}  // namespace paramd::server
