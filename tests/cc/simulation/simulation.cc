#include "tests/cc/simulation/simulation.h"

#include <unistd.h>

#include <filesystem>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "core/file.h"
#include "core/text.h"
#include "tests/cc/simulation/deployment.h"
#include "tests/cc/simulation/disturbances.h"
#include "tests/cc/simulation/world.h"

namespace paramd::simulation {
namespace {

using namespace std::chrono_literals;

constexpr Duration kStorm = 5s;
// Several times what the longest outage, a deadline and the steps below take together.
constexpr Duration kLongestRecovery = 60s;
constexpr std::uint64_t kStepsAfterStorm = 2;

// In memory if possible, since a run syncs many small files.
std::filesystem::path NewScratchPath() {
  const std::filesystem::path parent =
      access("/dev/shm", W_OK) == 0 ? "/dev/shm" : std::filesystem::temp_directory_path();
  return parent / ("paramd-" + RandomHex());
}

// Each simulation uses only some kinds of disturbance, so that the harsh ones do not always hide
// the subtle states. They come in bursts, since most bugs need one fault while another is being
// handled.
void ScheduleDisturbances(World& world, Deployment& deployment) {
  std::vector<Disturbance> chosen = {world.dice.Pick(Faults())};
  for (const std::span<const Disturbance> kinds : {Faults(), OperatorCalls()}) {
    const std::size_t odds = 1 + world.dice.Below(4);
    for (const Disturbance kind : kinds) {
      if (world.dice.OneIn(odds)) chosen.push_back(kind);
    }
  }
  if (world.bug == PlantedBug::kStandbyIsNotAwaited) chosen = {LoseNodeAtCommit};
  for (Duration at = world.dice.Between(0ms, 1s); at < kStorm;
       at += world.dice.Between(0ms, world.dice.OneIn(2) ? 80ms : 1200ms)) {
    world.timeline.After(at,
                         [&, disturb = world.dice.Pick(chosen)] { disturb(world, deployment); });
  }
}

template <typename Condition>
void RunUntil(World& world, const Condition& condition) {
  while (!world.journal.violation() && !condition()) world.timeline.RunNext();
}

void CheckRecovery(World& world, Deployment& deployment) {
  world.journal.Trace("== the faults stop");
  world.stormy = false;
  world.network.Calm();
  deployment.KillStrays();
  const std::uint64_t commits = world.referee.commits();
  const std::uint64_t reads = deployment.reads();
  const auto coordinator = [&]() -> CoordinatorDriver& {
    return *deployment.daemon(0).coordinator;
  };
  const auto all_works = [&] {
    return world.referee.commits() >= commits + kStepsAfterStorm && deployment.reads() > reads &&
           !coordinator().has_open_calls();
  };
  RunUntil(world, [&] { return all_works() || world.timeline.now() > kStorm + kLongestRecovery; });
  if (all_works()) return;
  world.journal.Expect(Invariant::kProgress, false, "the cluster has not recovered: ",
                       coordinator().status().ShortDebugString());
}

}  // namespace

Result Simulate(const Options& options) {
  const std::filesystem::path snapshot_dir = NewScratchPath();
  const absl::Cleanup remove = [&] { Remove(snapshot_dir).IgnoreError(); };
  World world(options, snapshot_dir);
  Deployment deployment(world);
  ScheduleDisturbances(world, deployment);
  KeepRepairing(world, deployment);
  RunUntil(world, [&] { return world.timeline.now() >= kStorm; });
  if (!world.journal.violation()) CheckRecovery(world, deployment);
  return {world.journal.violation(), world.journal.tally()};
}

}  // namespace paramd::simulation
