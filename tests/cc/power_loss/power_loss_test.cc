// Records a job's life on disk, then cuts the power at each point of it.
#include <functional>
#include <vector>

#include "tests/cc/expect.h"
#include "tests/cc/power_loss/image_checker.h"
#include "tests/cc/power_loss/recorder.h"
#include "tests/cc/scratch.h"

namespace paramd::test {
namespace {

namespace fs = std::filesystem;

using server::Coordinator;

constexpr std::uint64_t kMostSteps = 5;
constexpr std::uint32_t kSeedsPerCut = 8;

// The snapshots that the coordinator listed from `since` on. It lists a change before it answers
// the call.
struct Promise {
  Moment since = 0;
  Listing listing;
};

// A cluster on a recorded disk, and what it has promised.
class Life {
 public:
  explicit Life(DiskFaults faults = {}) : recorder_(std::in_place, history_, std::move(faults)) {}

  // Makes every kind of write and deletion, and stops at the first failure.
  absl::Status Live() {
    RETURN_IF_ERROR(Start());
    RETURN_IF_ERROR(Attach());  // The first snapshot, with the frozen files that all others share.
    RETURN_IF_ERROR(StepAndSave("named"));
    RETURN_IF_ERROR(StepAndSave("weights", /*weights_only=*/true));
    RETURN_IF_ERROR(StepAndResize(1));  // These save automatically, and the second prunes.
    RETURN_IF_ERROR(StepAndResize(2));
    RETURN_IF_ERROR(cluster_->Call(&Coordinator::RestoreSnapshot, RequestFor("named")).status());
    RETURN_IF_ERROR(cluster_->Call(&Coordinator::DeleteSnapshot, RequestFor("weights")).status());
    trainer_.reset();
    v1::JobRequest request;
    request.set_job(kJob);
    return cluster_->Call(&Coordinator::DeleteJob, request).status();
  }

  // After a kill: a new cluster sweeps up, and goes on with the job or creates it anew.
  absl::Status LiveAgain() {
    trainer_.reset();
    recorder_->Revive();
    RETURN_IF_ERROR(Start());
    RETURN_IF_ERROR(Attach());
    return StepAndSave("later");
  }

  // These two end the recording.
  absl::Status CutAtEachMoment(ImageChecker& checker) {
    RETURN_IF_ERROR(CutAtEachPromise(checker));
    for (std::size_t i = 0; i + 1 < promises_.size(); ++i) {
      const Promise& before = promises_[i];
      const Promise& after = promises_[i + 1];
      for (Moment moment = before.since + 1; moment < after.since; ++moment) {
        RETURN_IF_ERROR(CutAt(moment, before.listing, after.listing, checker));
      }
    }
    return absl::OkStatus();
  }

  absl::Status CutAtEachPromise(ImageChecker& checker, std::size_t first = 0) {
    recorder_.reset();
    for (const auto& [since, listing] : std::span(promises_).subspan(first)) {
      RETURN_IF_ERROR(CutAt(since, listing, listing, checker));
    }
    return absl::OkStatus();
  }

  bool killed() const { return recorder_->killed(); }
  const DiskHistory& history() const { return history_; }
  const std::vector<Promise>& promises() const { return promises_; }

 private:
  absl::Status Start() {
    ASSIGN_OR_RETURN(snapshot::Store store, snapshot::Store::Open(directory_.path()));
    cluster_.emplace(std::move(store), /*shards=*/2);
    cluster_->Settle();
    promises_.push_back({history_.now(), ListingOf(*cluster_)});
    cluster_->Observe([this] {
      const Listing listing = ListingOf(*cluster_);
      if (killed() || listing == promises_.back().listing) return;
      promises_.push_back({history_.now(), listing});
    });
    return absl::OkStatus();
  }

  absl::Status Attach() { return trainer_.emplace(*cluster_).Attach(kJob, SmallSpec()); }

  absl::Status StepAndSave(const std::string& name, bool weights_only = false) {
    RETURN_IF_ERROR(trainer_->Step());
    v1::CreateSnapshotRequest request;
    request.set_job(kJob);
    request.set_name(name);
    request.set_weights_only(weights_only);
    cluster_->Tick();  // Snapshots are ordered by their time.
    return cluster_->Call(&Coordinator::CreateSnapshot, request).status();
  }

  absl::Status StepAndResize(std::uint32_t shards) {
    RETURN_IF_ERROR(trainer_->Step());
    v1::ResizeRequest request;
    request.set_shards(shards);
    cluster_->Tick();
    RETURN_IF_ERROR(cluster_->Call(&Coordinator::Resize, request).status());
    return Attach();
  }

  absl::Status CutAt(Moment moment, const Listing& before, const Listing& after,
                     ImageChecker& checker) const {
    std::vector<Luck> lucks = {{0, 0}, {1, 0}, {1, 1}};
    for (std::uint32_t i = 0; i < kSeedsPerCut; ++i) {
      lucks.push_back({0.5, 0.5, static_cast<std::uint32_t>((moment * kSeedsPerCut) + i)});
    }
    for (const Luck& luck : lucks) {
      RETURN_IF_ERROR(Annotate(checker.Check(history_.AfterPowerCut(moment, luck), before, after),
                               absl::StrCat("a cut at moment ", moment, " with luck {", luck.names,
                                            ", ", luck.data, ", ", luck.seed, "}")));
    }
    return absl::OkStatus();
  }

  const ScratchDirectory directory_;
  DiskHistory history_{directory_.path()};
  std::optional<Recorder> recorder_;
  std::vector<Promise> promises_ = {{}};
  std::optional<WiredCluster> cluster_;
  std::optional<WiredTrainer> trainer_;
};

TEST(PowerLoss, TheOldSnapshotOrTheNewAlwaysRestores) {
  ImageChecker checker(kMostSteps);
  Life life;
  ASSERT_OK(life.Live());
  EXPECT_OK(life.CutAtEachMoment(checker));

  // Checks that the recording has the snapshots that it was meant to have.
  std::vector<std::string> heads;
  for (const Promise& promise : life.promises()) heads.push_back(promise.listing.head);
  heads.erase(std::unique(heads.begin(), heads.end()), heads.end());
  EXPECT_THAT(heads, testing::ElementsAre("", "auto-0", "named", "auto-3", "auto-4", "named", ""));
  EXPECT_TRUE(std::ranges::any_of(life.promises(), [](const Promise& promise) {
    return promise.listing.head == "auto-4" && !promise.listing.steps.contains("auto-0");
  }));
  RecordProperty("moments", static_cast<int>(life.history().now()));
  RecordProperty("images", static_cast<int>(checker.distinct_images()));
}

// A killed process leaves changes that its successor can see, but that are not durable yet.
TEST(PowerLoss, ARestartBuildsOnNothingThatAKillLeftUnsynced) {
  ImageChecker checker(kMostSteps);
  int sync = 0;
  for (;; ++sync) {
    SCOPED_TRACE(absl::StrCat("killed at sync ", sync));
    Life life({.kill_at_sync = sync});
    const absl::Status lived = life.Live();
    if (!life.killed()) {
      ASSERT_OK(lived);
      break;
    }
    const std::size_t promised_before = life.promises().size();
    ASSERT_OK(life.LiveAgain());
    EXPECT_OK(life.CutAtEachPromise(checker, promised_before));
  }
  EXPECT_GT(sync, 0);
  RecordProperty("kills", sync);
}

// The parameter matches the paths whose syncs the disk ignores.
class IgnoredSync : public testing::TestWithParam<std::pair<const char*, const char*>> {};

TEST_P(IgnoredSync, IsCaught) {
  ImageChecker checker(kMostSteps);
  const testing::Matcher<std::string> ignored = testing::ContainsRegex(GetParam().second);
  Life life({.ignores_sync = [&](const fs::path& path) { return ignored.Matches(path); }});
  ASSERT_OK(life.Live());
  EXPECT_FALSE(life.CutAtEachMoment(checker).ok());
}

INSTANTIATE_TEST_SUITE_P(
    PowerLoss, IgnoredSync,
    testing::Values(std::pair("TensorFiles", "/files/."), std::pair("Manifests", "/snapshots/."),
                    std::pair("Head", "/jobs/job/\\.tmp-"), std::pair("PoolDirectory", "/files$"),
                    std::pair("ManifestDirectory", "/snapshots$"),
                    std::pair("JobDirectory", "/jobs/job$"), std::pair("JobsDirectory", "/jobs$")),
    [](const auto& info) { return info.param.first; });

}  // namespace
}  // namespace paramd::test
