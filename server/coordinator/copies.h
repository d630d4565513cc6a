#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "server/coordinator/round.h"

namespace paramd::server {

// One shard of one job, in one daemon's memory.
struct Copy {
  std::uint32_t member = 0;
  std::uint64_t id = 0;          // What its commands carry as their stamp's job id.
  std::uint64_t host_bytes = 0;  // Counted here for a standby only.
  bool unfilled = false;
  bool missed_update = false;   // It is sealed, and has yet to finish the job's last update.
  std::string why_not_lasting;  // From its latest answer.

  Order With(v1::Command command) const;
};

// Where a job's shards lie.
struct Copies {
  Orders ToPrimaries(const v1::Command& command) const;
  Orders ToStandbys(const v1::Command& command) const;
  Orders ToAll(const v1::Command& command) const;

  // Takes the answers to ToPrimaries, or to ToAll.
  void NoteLasting(const Answers& answers);

  // By shard. While a job is being reinstated, a standby stands in for a primary that was lost.
  std::vector<Copy> primaries;
  std::map<std::uint32_t, Copy> standbys;  // By shard.
};

}  // namespace paramd::server
