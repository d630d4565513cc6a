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

using Answers = std::vector<v1::ShardMessage::Answer>;  // By shard.

// One command to each shard, and their answers. Answers that arrive after the round has been
// destroyed are ignored.
class Round {
 public:
  // A disk counts as too slow if it needs more than the disk timeout for this many bytes.
  static constexpr std::uint64_t kStrideBytes = 256 * kMiB;

  // Sends the commands, on behalf of `job`.
  Round(Cluster& cluster, std::string job, std::vector<v1::Command> commands);
  Round(const Round&) = delete;
  Round& operator=(const Round&) = delete;
  ~Round();

  void OnAnswer(std::uint32_t shard, const v1::ShardMessage::Answer& answer);
  void OnProgress(std::uint32_t shard, const v1::ShardMessage::Progress& progress);

  std::uint64_t id() const { return id_; }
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
    std::optional<v1::ShardMessage::Answer> answer;
    v1::ShardMessage::Progress progress;
    Seconds stride_began{};
  };

  Cluster& cluster_;
  const std::string job_;
  const std::uint64_t id_;
  const char* const activity_;  // The name for Progress, or null if the command uses no files.
  std::vector<Share> shares_;   // By shard.
  std::size_t unanswered_;
  absl::Status status_;
};

}  // namespace paramd::server
