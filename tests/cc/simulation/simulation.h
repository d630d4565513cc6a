// A whole cluster in one thread and in virtual time: the real coordinator, shards and snapshot
// store, with modelled trainers, a modelled network and faults. A seed decides all of a run.
//
// It has one job of small tensors under SGD, and no gRPC. journal.h lists what is checked.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>

#include "tests/cc/simulation/journal.h"

namespace paramd::simulation {

// Bugs that show that the checks can fail. Each is a shim around the real code, which has no
// switches.
enum class PlantedBug : std::uint8_t {
  kNone,
  kNoDeduplication,           // A shard gives each frame a number of its own.
  kNoFencing,                 // A shard gives stale frames its own stamp.
  kNoRollingForward,          // A suspended shard ignores the update that it had missed.
  kRecoveryToNewest,          // The newest snapshot becomes the head when a cluster epoch begins.
  kAnnouncesBeforeRecording,  // A Record counts as answered as soon as it is sent.
  kStandbyIsNotAwaited,       // So does a standby's Seal or Record.
  kNoJournal,                 // A daemon that is killed in mid-update leaves no marks.
  kDeposedIsObeyed,           // A shard that has a new coordinator still listens to the old one.
};

struct Options {
  std::uint64_t seed = 0;
  PlantedBug bug = PlantedBug::kNone;
  std::ostream* trace = nullptr;  // Gets every message, fault and log line.
};

struct Result {
  std::optional<Violation> violation;
  Tally tally;
};

// Trains through some seconds of faults, and then without faults until steps and reads succeed
// again.
Result Simulate(const Options& options);

}  // namespace paramd::simulation
