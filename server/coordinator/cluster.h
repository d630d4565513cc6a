#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "server/coordinator/disk_queue.h"
#include "server/coordinator/effects.h"
#include "server/coordinator/operation_queue.h"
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
    // It has taken part in an epoch's beginning, and so may hold copies that jobs rely on.
    bool enlisted = false;
    // Set when it is asked for a sign of life, until it next sends anything.
    std::optional<Seconds> challenged_at;
    // A resize has cut it off, and goes on without it.
    bool given_up = false;
  };

  Cluster(Effects& effects, const Settings& settings, std::uint64_t seed)
      : size(settings.shards),
        effects_(effects),
        settings_(settings),
        random_(seed),
        disk_(effects) {}

  Effects& effects() { return effects_; }
  const Settings& settings() const { return settings_; }
  std::uint64_t Random() { return random_(); }
  // Returns the first of `count` consecutive command ids.
  std::uint64_t NewIds(std::size_t count) { return std::exchange(next_id_, next_id_ + count); }

  void SetTime(Time now);
  Time now() const { return now_; }
  // The clock for all deadlines. It skips the time in which the coordinator was stalled, and
  // ignores changes of the date, so that neither makes trainers or shards look late.
  Seconds uptime() const { return uptime_; }

  // Returns the indices below `count` of the shards that have not joined.
  std::vector<std::uint32_t> MissingShards(std::uint32_t count) const;

  // The id of the snapshot directory. Shard 0 must have joined.
  const std::string& directory_id() const { return members.at(0).hello.snapshot_dir_id(); }

  // How many nodes the shards that have joined lie on.
  std::size_t CountNodes() const;

  // Asks a member for a sign of life, unless it still owes one.
  void Challenge(std::uint32_t index);
  // Whether it has owed one for so long that it must be frozen or cut off.
  bool IsSilent(const Member& member) const;

  Orders ToEveryShard(const v1::Command& command) const;
  // Sends the commands, and expects no answers.
  void Tell(const Orders& orders);
  // Sends the commands, and ends with the first error once all have been answered.
  Task Ask(std::string job, Orders orders, Answers* answers = nullptr);

  // Runs `work` on the snapshot directory, and stores what it returns in `result`. `work` may
  // outlive the task. It touches only `job`'s files, or the whole directory if `job` is empty.
  template <typename Result>
  Task OnDisk(std::string job, std::function<Result(const snapshot::Store&)> work, Result& result) {
    const auto outcome = std::make_shared<Result>();
    Task use = UseDisk(std::move(job),
                       [work, outcome](const snapshot::Store& store) { *outcome = work(store); });
    CO_RETURN_IF_ERROR(co_await use);
    result = std::move(*outcome);
    co_return StatusOf(result);
  }
  Task OnDisk(std::string job, std::function<absl::Status(const snapshot::Store&)> work);
  // Fails while disk work for `job` is overdue. An empty name asks about every job.
  absl::Status CheckDiskAnswers(const std::string& job = "") const;

  void OnDiskDone(std::uint64_t id) { disk_.OnDone(id, uptime_); }

  // Notes an event that the job's operations may be waiting for. Only jobs that were woken are run,
  // so that an event costs the same however many jobs there are.
  void Wake(const std::string& job) { woken_.insert(job); }
  std::optional<std::string> TakeWoken();

  std::uint32_t size;
  std::map<std::uint32_t, Member> members;  // By index. Indices from `size` on are spares.
  std::map<std::uint64_t, Round*> rounds;   // By their last command id.
  std::map<std::string, Job*> jobs;         // By name. Each adds and removes itself.
  std::set<std::string> wanting_room;       // Jobs that wait for others to give memory back.
  v1::Epoch epoch;
  std::string owner_file;  // The file that marks the snapshot directory as this cluster's.
  bool displaced = false;  // Another cluster has taken over the snapshot directory.

 private:
  static absl::Status StatusOf(const absl::Status& status) { return status; }
  template <typename T>
  static absl::Status StatusOf(const absl::StatusOr<T>& result) {
    return result.status();
  }

  Task UseDisk(std::string job, std::function<void(const snapshot::Store&)> work);

  Effects& effects_;
  const Settings settings_;
  std::mt19937_64 random_;
  Time now_;
  Seconds uptime_{};
  std::uint64_t next_id_ = 1;
  DiskQueue disk_;
  std::set<std::string> woken_;
};

}  // namespace paramd::server
