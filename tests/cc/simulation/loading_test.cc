// Jobs that take turns in the shards' memory, and what a job keeps without a catalog.
#include <optional>

#include "tests/cc/expect.h"
#include "tests/cc/scratch.h"
#include "tests/cc/simulation/failing_disk.h"
#include "tests/cc/tensors.h"
#include "tests/cc/wired/trainer.h"

namespace paramd::simulation::loading {
namespace {

using server::Coordinator;
using test::WiredTrainer;

class Loading : public testing::Test {
 protected:
  Loading() { Start(); }

  // A cluster that knows only what the snapshot directory holds.
  void Start() {
    cluster_.emplace(snapshot::Store::Open(root_.path()).value(), /*shards=*/1);
    cluster_->Settle();
  }

  // Takes a step, which is not saved.
  test::JobContents Train(const std::string& job) {
    WiredTrainer trainer(*cluster_);
    EXPECT_OK(trainer.Attach(job, spec_));
    EXPECT_OK(trainer.Step());
    return trainer.Read().value();
  }

  absl::StatusOr<test::JobContents> Read(const std::string& job) {
    WiredTrainer reader(*cluster_);
    RETURN_IF_ERROR(reader.Attach(job, spec_));
    return reader.Read();
  }

  std::vector<std::string> Phases() {
    std::vector<std::string> phases;
    const v1::ClusterStatus status = cluster_->coordinator().GetStatus();
    for (const v1::JobStatus& job : status.jobs()) phases.push_back(job.phase());
    return phases;
  }

  // A shard holds one such job, but not two.
  const v1::JobSpec spec_ = test::MakeSpec({{140'000}}, v1::ADAM);
  const test::ScratchDirectory root_;
  std::optional<test::WiredCluster> cluster_;
};

TEST_F(Loading, AnIdleJobIsSavedAndMakesRoomAndComesBackWhenUsed) {
  const test::JobContents first = Train("a");
  Train("b");
  EXPECT_THAT(Phases(), testing::ElementsAre("unloaded", "ready"));
  EXPECT_TRUE(Read("a").value() == first);
  EXPECT_THAT(Phases(), testing::ElementsAre("ready", "unloaded"));

  Start();
  EXPECT_THAT(Phases(), testing::ElementsAre("ready", "unloaded"));
  v1::CreateSnapshotRequest request;
  request.set_job("b");
  EXPECT_EQ(cluster_->Call(&Coordinator::CreateSnapshot, request).value().step(), 1);
  EXPECT_THAT(Phases(), testing::ElementsAre("unloaded", "ready"));
}

TEST_F(Loading, AJobStaysIfItIsInUseOrCannotBeSavedOrLeavingWouldNotHelp) {
  const auto is_refused = [&](const v1::JobSpec& spec) {
    return test::Fails(WiredTrainer(*cluster_).Attach("b", spec),
                       absl::StatusCode::kResourceExhausted, "does not fit");
  };
  const test::JobContents first = Train("a");
  {
    WiredTrainer user(*cluster_);
    ASSERT_OK(user.Attach("a", spec_));
    EXPECT_TRUE(is_refused(spec_));
  }
  {
    const FailingDisk disk(FailingDisk::Full());
    EXPECT_TRUE(is_refused(spec_));
  }
  EXPECT_TRUE(is_refused(test::MakeSpec({{10'000'000}}, v1::ADAM)));
  {
    std::string error;
    WiredTrainer creator(*cluster_, [&](const v1::CoordinatorMessage& message) {
      error += message.error().message();
    });
    v1::TrainerMessage message;
    message.mutable_attach()->set_job("b");
    *message.mutable_attach()->mutable_spec() = spec_;
    message.mutable_attach()->set_buffer_bytes(test::WiredCluster::kShardMemoryBytes);
    creator.Send(message);
    cluster_->Settle();
    EXPECT_THAT(error, testing::HasSubstr("does not fit"));
  }
  EXPECT_THAT(Phases(), testing::ElementsAre("ready"));
  EXPECT_TRUE(Read("a").value() == first);
}

TEST_F(Loading, AStartReadsEachManifestOnceAndEachJobAlike) {
  const auto add = [&](const std::string& job, int snapshots) {
    WiredTrainer creator(*cluster_);
    ASSERT_OK(creator.Attach(job, test::SmallSpec()));
    for (int i = 0; i < snapshots; ++i) {
      v1::CreateSnapshotRequest request;
      request.set_job(job);
      request.set_name(absl::StrCat("snapshot-", i));
      ASSERT_OK(cluster_->Call(&Coordinator::CreateSnapshot, request));
    }
  };
  const auto reads_of_a_start = [&] {
    int reads = 0;
    const FailingDisk counter([&](DiskCall call) {
      reads += call == DiskCall::kRead ? 1 : 0;
      return 0;
    });
    Start();
    return reads;
  };
  const int empty = reads_of_a_start();
  add("a", 1);
  const int per_job = reads_of_a_start() - empty;
  for (const char* job : {"b", "c", "d"}) add(job, 1);
  EXPECT_EQ(reads_of_a_start(), empty + (4 * per_job));
  add("e", 11);
  EXPECT_EQ(reads_of_a_start(), empty + (5 * per_job) + 10);
}

TEST_F(Loading, TheSnapshotsHoldTheJobsPolicy) {
  Train("a");
  {
    WiredTrainer chooser(*cluster_);
    v1::TrainerMessage message;
    message.mutable_attach()->set_job("a");
    message.mutable_attach()->set_resume(true);
    message.mutable_attach()->mutable_policy()->set_keep_snapshots(4);
    message.mutable_attach()->mutable_policy()->set_snapshot_every_steps(1);
    cluster_->Tick();
    chooser.Send(message);
    cluster_->Settle();
  }
  Start();
  cluster_->RestartShard(0);  // Each WiredCluster draws the same ids in its first epoch.
  for (int step = 0; step < 4; ++step) {
    for (int tick = 0; tick < 2; ++tick) cluster_->Tick();  // Snapshots are ordered by their time.
    Train("a");
  }
  const v1::SnapshotList list = cluster_->coordinator().ListSnapshots("a").value();
  EXPECT_EQ(list.snapshots_size(), 4);
  EXPECT_EQ(list.head(), "auto-5");
}

}  // namespace
}  // namespace paramd::simulation::loading
