#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "server/coordinator/effects.h"
#include "server/coordinator/task.h"

namespace paramd::server {

using Time = std::chrono::system_clock::time_point;
using Answers = std::vector<v1::ShardMessage::Answer>;  // By shard.

// What a job's operations can use: the shards, the disk, the time and random numbers.
class Cluster {
 public:
  struct Member {
    v1::ShardMessage::Hello hello;
    bool leaving = false;
    bool dismissed = false;
  };

  Cluster(Effects& effects, std::uint32_t shard_count, std::uint64_t seed)
      : members(shard_count), effects_(effects), random_(seed) {}

  std::uint32_t size() const { return static_cast<std::uint32_t>(members.size()); }
  Effects& effects() { return effects_; }
  std::uint64_t Random() { return random_(); }

  // "shard 1", "shards 1, 3"; empty if all are up.
  std::string MissingShards() const;

  // Sends to every shard, and wants no answer.
  void Tell(const v1::Command& command);

  // Sends each shard its command, and ends with the first error once all have answered.
  Task AskEach(std::vector<v1::Command> commands, Answers* answers = nullptr);
  Task Ask(const v1::Command& command, Answers* answers = nullptr);

  // Stores what `work` returns for the snapshot directory in `result`. `work` may outlive the task.
  template <typename Result>
  Task OnDisk(std::function<Result(const snapshot::Store&)> work, Result& result) {
    const auto outcome = std::make_shared<Result>();
    const std::uint64_t id = ++last_id_;
    effects_.UseDisk(id, [work, outcome](const snapshot::Store& store) { *outcome = work(store); });
    co_await Until([&] { return disk_done_ >= id; });
    result = std::move(*outcome);
    co_return StatusOf(result);
  }
  Task OnDisk(std::function<absl::Status(const snapshot::Store&)> work);

  void OnAnswer(std::uint32_t shard, const v1::ShardMessage::Answer& answer);
  void OnDiskDone(std::uint64_t id) { disk_done_ = id; }

  std::vector<std::optional<Member>> members;  // By index; absent while down.
  v1::Epoch epoch;
  Time now;

 private:
  static absl::Status StatusOf(const absl::Status& status) { return status; }
  template <typename T>
  static absl::Status StatusOf(const absl::StatusOr<T>& result) {
    return result.status();
  }

  Effects& effects_;
  std::mt19937_64 random_;
  std::uint64_t last_id_ = 0;
  std::uint64_t disk_done_ = 0;
  // By command id, then by shard.
  std::map<std::uint64_t, std::map<std::uint32_t, v1::ShardMessage::Answer>> rounds_;
};

}  // namespace paramd::server
