#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <tuple>

#include "server/snapshot/store.h"
#include "tests/cc/simulation/failing_disk.h"
#include "tests/cc/simulation/journal.h"
#include "tests/cc/simulation/network.h"
#include "tests/cc/simulation/referee.h"
#include "tests/cc/simulation/simulation.h"
#include "tests/cc/simulation/timeline.h"

namespace paramd::simulation {

inline constexpr const char* kSessionAddress = "sessions";
inline constexpr const char* kJoinAddress = "members";

class ShardService;

// What all parts of a run share.
struct World {
  World(const Options& options, const std::filesystem::path& snapshot_dir)
      : bug(options.bug),
        dice(options.seed),
        journal(timeline, options.trace),
        store(snapshot::Store::Open(snapshot_dir).value()) {}

  // Decides whether something goes wrong by itself, such as a trainer's stall. It is never true
  // once the faults stop.
  bool Mishap(std::size_t odds) { return stormy && dice.OneIn(odds); }

  // How long some work on the snapshot directory takes, if it starts now.
  Duration DiskDelay() {
    using namespace std::chrono_literals;
    const Duration hang = std::max(disk_hangs_until - timeline.now(), Duration(0));
    return hang + dice.Between(1ms, Mishap(6) ? 500ms : 20ms);
  }

  // What goes wrong with some work on the snapshot directory, if it runs now.
  FailingDisk::Rule DiskTrouble() {
    FailingDisk::Rule rule;
    const char* path = nullptr;
    if (timeline.now() < disk_is_full_until) {
      std::tie(rule, path) = std::pair(FailingDisk::Full(), "write on a full disk");
    } else if (timeline.now() < disk_is_read_only_until) {
      std::tie(rule, path) = std::pair(FailingDisk::ReadOnly(), "change on a read-only disk");
    } else if (timeline.now() < disk_is_flaky_until) {
      const int calls = static_cast<int>(dice.Below(16));
      std::tie(rule, path) = std::pair(FailingDisk::OnceAfter(calls), "I/O error");
    } else {
      return nullptr;
    }
    return [this, rule, path](DiskCall call) {
      const int error = rule(call);
      if (error != 0) journal.Reach(path);
      return error;
    };
  }

  const PlantedBug bug;
  Timeline timeline;
  Dice dice;
  Journal journal;
  Network network{timeline, dice, journal};
  const snapshot::Store store;
  Referee referee{journal, store};

  std::map<std::string, ShardService*> services;     // By address.
  std::set<std::uint64_t> gone_processes;            // Daemons that have died, or been replaced.
  std::set<std::uint32_t> retaken_shards;            // Those that a replaced daemon serves again.
  std::map<std::uint64_t, std::uint64_t> fenced_by;  // Each daemon's latest coordinator.
  std::uint64_t directory_owner = 0;                 // The latest coordinator, counted from 1.
  std::uint64_t ruling_coordinator = 0;              // The latest that has begun an epoch.
  std::uint64_t ruling_epoch_id = 0;                 // That coordinator's latest epoch.

  bool stormy = true;
  Action at_next_commit;  // May be null.
  const bool tears_updates = dice.OneIn(4);
  Duration disk_hangs_until{};
  Duration disk_is_full_until{};
  Duration disk_is_read_only_until{};
  Duration disk_is_flaky_until{};
  std::uint32_t last_batch = 0;
};

}  // namespace paramd::simulation
