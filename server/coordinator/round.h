#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "core/limits.h"
#include "paramd/v1/admin.pb.h"
#include "paramd/v1/control.pb.h"
#include "server/coordinator/settings.h"

namespace paramd::server {

class Cluster;

// A command, and the index of the daemon that gets it.
struct Order {
  std::uint32_t member = 0;
  v1::Command command;
};

using Orders = std::vector<Order>;
using Answers = std::vector<v1::ShardMessage::Answer>;  // One for each order.

// Commands that are sent together, and their answers. Answers that arrive after the round has been
// destroyed are ignored.
class Round {
 public:
  // A disk counts as too slow if it needs more than the disk timeout for this many bytes.
  static constexpr std::uint64_t kStrideBytes = 256 * kMiB;

  // Sends the commands, on behalf of `job`.
  Round(Cluster& cluster, std::string job, Orders orders);
  Round(const Round&) = delete;
  Round& operator=(const Round&) = delete;
  ~Round();

  // These ignore a message that is not for this round.
  void OnAnswer(std::uint32_t member, const v1::ShardMessage::Answer& answer);
  void OnProgress(std::uint32_t member, const v1::ShardMessage::Progress& progress);

  // The commands have consecutive ids that end with this one.
  std::uint64_t last_id() const { return first_id_ + shares_.size() - 1; }
  const std::string& job() const { return job_; }
  bool done() const { return unanswered_ == 0; }
  const absl::Status& status() const { return status_; }  // The first error so far.
  Answers TakeAnswers();                                  // Call it only once done().

  // Fails, naming the shard, if some shard's disk is too slow.
  absl::Status CheckPace() const;

  // These two are for the job's status.
  std::vector<std::uint32_t> Unanswered() const;
  std::optional<v1::Progress> Progress() const;

 private:
  struct Share {
    std::uint32_t member = 0;
    std::optional<v1::ShardMessage::Answer> answer;
    v1::ShardMessage::Progress progress;
    Seconds stride_began{};
  };

  Share* OpenShare(std::uint32_t member, std::uint64_t command_id);

  Cluster& cluster_;
  const std::string job_;
  const std::uint64_t first_id_;
  const char* const activity_;  // The name for Progress, or null if the command uses no files.
  std::vector<Share> shares_;   // One for each order.
  std::size_t unanswered_;
  absl::Status status_;
};

}  // namespace paramd::server
