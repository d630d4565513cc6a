// What an operator chooses about the coordinator. docs/daemon.md has the flags.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

namespace paramd::server {

using Seconds = std::chrono::duration<double>;

// The settings that a job may override. See JobPolicy in job.proto.
struct Policy {
  std::uint64_t snapshot_every_steps = 0;
  std::optional<Seconds> snapshot_every;  // If absent, it follows from what a snapshot costs.
  std::uint32_t keep_snapshots = 2;
  Seconds slot_timeout{300};
};

struct Settings {
  std::uint32_t shards = 1;  // The cluster's size until a resize.
  Policy policy;
  bool snapshots_are_in_data_dir = false;
  Seconds trainer_timeout{30};  // How long a trainer may be silent.
  Seconds disk_timeout{60};     // The time allowed for a manifest, or for each Round::kStrideBytes.
  std::optional<Seconds> grace_period;  // How long a supervisor lets a stop take, if that is known.
  // How long the daemons may need to find a coordinator that has just started.
  Seconds rejoin_time{3};
};

}  // namespace paramd::server
