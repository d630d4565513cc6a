// PARAMD_SIM_SEEDS=N runs seeds 0 to N - 1. PARAMD_SIM_REPLAY=S runs seed S alone, with a trace.
#include "tests/cc/simulation/simulation.h"

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <set>
#include <sstream>
#include <string>

#include "gtest/gtest.h"

namespace paramd::simulation {
namespace {

using enum Invariant;

constexpr std::uint64_t kDefaultSeeds = 2000;
constexpr std::uint64_t kSeedsThatReachAll = 1000;
constexpr int kMostFailuresShown = 10;

// What the seeds must reach between them, or passing would say little.
constexpr const char* kPaths[] = {
    // Messages.
    "late message", "broken stream", "resent chunk", "repeated finish", "early frame",
    "stale frame",
    // Clients.
    "paused client", "killed client", "stopped client", "duplicated client", "new program",
    // Daemons and disks.
    "paused daemon", "killed shard", "killed coordinator", "lost catalog", "lost data directory",
    "stopped daemon", "stopped cluster", "write on a full disk", "change on a read-only disk",
    "I/O error", "stop postponed", "snapshot timed out",
    // Lasting memory and nodes.
    "killed cluster", "killed in mid-update", "inherited memory", "lost a node",
    "lost the coordinator's node", "lost a node that standbys cover", "replaced a running shard",
    "replaced a running coordinator", "displaced a daemon", "coordinator stepped down",
    "filled standby", "retired standby", "primary filled from its standby", "lost every copy",
    "recalled a step that nobody had heard of", "undid half a change",
    // Steps.
    "applied step", "skipped step", "aborted step", "discarded gradients", "abandoned slot",
    "dropped gradient", "slot void before its finish", "void slot", "slot handed back",
    "slot left in mid-step", "in doubt, and committed", "in doubt, and void", "rank taken over",
    "silent trainer dismissed", "stalled trainer dismissed",
    // Meetings and drafts.
    "measured norm", "edited gradient", "reopened sums", "void meeting", "committed patch",
    // Reads and writes.
    "confirmed read", "held read", "outdated read", "write", "write that broke off",
    "half-made job discarded",
    // Snapshots and epochs.
    "snapshot", "snapshot overtaken by a step", "verified snapshot", "pruned snapshot",
    "deleted snapshot", "deleted job", "restored an older step", "restored weights", "resize",
    "rollback", "announced rollback", "recovery without loss", "reinstated job", "missed update"};

std::optional<std::uint64_t> NumberFrom(const char* variable) {
  const char* text = std::getenv(variable);
  return text == nullptr ? std::nullopt : std::optional(std::stoull(text));
}

std::string HowToReplay(std::uint64_t seed) {
  return absl::StrCat("To replay: PARAMD_SIM_REPLAY=", seed,
                      " simulation_test --gtest_filter='*.KeepsTheInvariants'\n");
}

// While it lives, a crash names the seed too.
class CrashNotice {
 public:
  explicit CrashNotice(std::uint64_t seed) {
    notice = HowToReplay(seed);
    struct sigaction action = {};
    action.sa_handler = OnCrash;
    sigaction(SIGABRT, &action, &on_abort);
    sigaction(SIGSEGV, &action, &on_fault);
  }
  ~CrashNotice() { RestoreHandlers(); }

 private:
  static void RestoreHandlers() {
    sigaction(SIGABRT, &on_abort, nullptr);
    sigaction(SIGSEGV, &on_fault, nullptr);
  }

  // Once this returns, the signal comes again, for the earlier handler.
  static void OnCrash(int /*signal*/) {
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, notice.data(), notice.size());
    RestoreHandlers();
  }

  static inline std::string notice;
  static inline struct sigaction on_abort;
  static inline struct sigaction on_fault;
};

testing::AssertionResult Passes(const Options& options, Tally& tally) {
  const CrashNotice notice(options.seed);
  const Result result = Simulate(options);
  for (const auto& [path, count] : result.tally) tally[path] += count;
  if (!result.violation) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "seed " << options.seed << " breaks invariant "
         << static_cast<int>(result.violation->invariant) << ": " << result.violation->what << "\n"
         << HowToReplay(options.seed);
}

TEST(Simulation, KeepsTheInvariants) {
  Tally tally;
  if (const std::optional<std::uint64_t> seed = NumberFrom("PARAMD_SIM_REPLAY")) {
    EXPECT_TRUE(Passes({.seed = *seed, .trace = &std::cout}, tally));
    return;
  }
  const std::uint64_t seeds = NumberFrom("PARAMD_SIM_SEEDS").value_or(kDefaultSeeds);
  int failures = 0;
  for (std::uint64_t seed = 0; seed < seeds; ++seed) {
    const testing::AssertionResult passed = Passes({.seed = seed}, tally);
    EXPECT_TRUE(passed);
    if (!passed && ++failures == kMostFailuresShown) return;
  }
  for (const auto& [path, count] : tally) std::cout << count << "\t" << path << "\n";
  if (seeds < kSeedsThatReachAll) return;
  for (const char* path : kPaths) EXPECT_TRUE(tally.contains(path)) << "no seed reached: " << path;
}

std::string TraceOf(std::uint64_t seed) {
  std::ostringstream trace;
  Simulate({.seed = seed, .trace = &trace});
  return trace.str();
}

TEST(Simulation, TheSeedAloneDecidesARun) {
  std::set<std::string> traces;
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    const std::string trace = TraceOf(seed);
    EXPECT_TRUE(trace == TraceOf(seed)) << "two runs differ. " << HowToReplay(seed);
    EXPECT_TRUE(traces.insert(trace).second) << "seed " << seed << " repeats an earlier one";
  }
}

TEST(Simulation, TracingDoesNotChangeARun) {
  std::ostringstream trace;
  EXPECT_EQ(Simulate({.seed = 1, .trace = &trace}).tally, Simulate({.seed = 1}).tally);
}

// Whether some seed shows that the bug breaks that invariant.
bool IsCaught(PlantedBug bug, Invariant invariant) {
  for (std::uint64_t seed = 0; seed < kDefaultSeeds; ++seed) {
    const std::optional<Violation> violation = Simulate({.seed = seed, .bug = bug}).violation;
    if (violation && violation->invariant == invariant) return true;
  }
  return false;
}

TEST(PlantedBug, WithoutDeduplicationABatchCountsTwice) {
  EXPECT_TRUE(IsCaught(PlantedBug::kNoDeduplication, kExactlyOnce));
}

TEST(PlantedBug, WithoutFencingAVoidBatchCountsAndAReadIsMislabelled) {
  EXPECT_TRUE(IsCaught(PlantedBug::kNoFencing, kExactlyOnce));
  EXPECT_TRUE(IsCaught(PlantedBug::kNoFencing, kTrueReads));
}

TEST(PlantedBug, AShardThatMissedAnUpdateServesOldWeights) {
  EXPECT_TRUE(IsCaught(PlantedBug::kNoRollingForward, kMatchesReference));
}

TEST(PlantedBug, AStepThatIsAnnouncedBeforeItIsRecordedIsLost) {
  EXPECT_TRUE(IsCaught(PlantedBug::kAnnouncesBeforeRecording, kNoLoss));
}

TEST(PlantedBug, AStandbyThatIsNotAwaitedLacksAStep) {
  EXPECT_TRUE(IsCaught(PlantedBug::kStandbyIsNotAwaited, kNoLoss));
}

TEST(PlantedBug, WithoutTheJournalATensorIsUpdatedTwice) {
  EXPECT_TRUE(IsCaught(PlantedBug::kNoJournal, kMatchesReference));
}

TEST(PlantedBug, ADeposedCoordinatorThatIsObeyedMovesTheShards) {
  EXPECT_TRUE(IsCaught(PlantedBug::kDeposedIsObeyed, kMatchesReference));
}

TEST(PlantedBug, RecoveryToTheNewestSnapshotUndoesARestore) {
  EXPECT_TRUE(IsCaught(PlantedBug::kRecoveryToNewest, kSoundHead));
}

}  // namespace
}  // namespace paramd::simulation
