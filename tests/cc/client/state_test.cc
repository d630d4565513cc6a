// Creating, reading, writing and saving a job.
#include <atomic>

#include "core/file.h"
#include "core/status.h"
#include "tests/cc/client/cluster.h"

namespace paramd::test {
namespace {

using absl::StatusCode;
using client::Job;

class State : public ClusterTest {
 protected:
  void SetUp() override { Start(2); }

  // Takes a step that subtracts `factor` times a Ramp from the large tensor.
  void Train(const Trainer& trainer, float factor) {
    ASSERT_OK(Scatter(trainer, kLarge, factor));
    ASSERT_OK(trainer->Step(Report()));
  }
};

TEST_F(State, AJobWithStepsOrAnotherSpecIsNotJoinedByAccident) {
  Train(Attach(), 1);
  client::JobOptions options = Options();
  options.resume = false;
  EXPECT_TRUE(Fails(Job::Attach(options, spec_, Ramps()), StatusCode::kAlreadyExists, "resume"));
  spec_.mutable_tensors(kSmall)->set_shape(0, 6);
  EXPECT_TRUE(Fails(Job::Attach(Options(), spec_, Ramps()), StatusCode::kFailedPrecondition,
                    "'t1' is [5] in the job, but [6] in this trainer"));
}

TEST_F(State, AHalfMadeJobIsDiscarded) {
  EXPECT_TRUE(Fails(Job::Attach(Options(), spec_, {}), StatusCode::kInvalidArgument, "'t0'"));
  EXPECT_TRUE(Fails(Job::Open(Options()), StatusCode::kNotFound, "no job 'job'"));
  EXPECT_TRUE(Attach()->created());
}

TEST_F(State, AJobIsCreatedPieceByPieceAtAnotherRunsStep) {
  int reads = 0;
  const auto read = [&](const client::Origin::Upload& upload) -> absl::StatusOr<client::Contents> {
    ++reads;
    for (const client::TensorData& data : Ramps().tensors) RETURN_IF_ERROR(upload({data}));
    EXPECT_TRUE(Fails(upload({Ramps().tensors[0]}), StatusCode::kInvalidArgument, "given twice"));
    return client::Contents();
  };
  client::JobOptions options = Options();
  options.resume = false;
  const client::Origin origin{.read = read, .first_step = 7};
  EXPECT_EQ(Job::AttachFrom(options, spec_, origin).value()->step(), 7);
  const Trainer joiner = Job::AttachFrom(options, spec_, origin).value();
  EXPECT_EQ(reads, 2);  // The job was left over, so it was compared.
  ASSERT_OK(Job::AttachFrom(options, spec_, origin));
  EXPECT_EQ(reads, 2);  // Now a trainer is using it.
  Train(joiner, 1);
  EXPECT_EQ(joiner->step(), 8);
  EXPECT_TRUE(Fails(Job::AttachFrom(options, spec_, origin), StatusCode::kAlreadyExists, "resume"));
}

TEST_F(State, AJobThatDoesNotFitIsRefusedWithTheFiguresAndDeletingOneMakesRoom) {
  Stop();
  Start(2, /*memory_limit=*/5 * kMiB, /*gpu_memory_limit=*/1);
  Trainer first = Attach();
  client::JobOptions second = Options();
  second.name = "second";
  EXPECT_TRUE(
      Fails(Job::Attach(second, spec_, Ramps()), StatusCode::kResourceExhausted, "of the 5.0 MiB"));
  EXPECT_TRUE(Fails(Admin().DeleteJob("job"), StatusCode::kFailedPrecondition, "in use"));
  first.reset();
  ASSERT_OK(Admin().DeleteJob("job"));
  EXPECT_TRUE(Sees(Attach(second), kLarge, 1));
}

TEST_F(State, BuffersTrainerStatesAndDescriptionsCountAgainstTheMemoryLimit) {
  Stop();
  Start(1, /*memory_limit=*/3 * kMiB, /*gpu_memory_limit=*/1);
  spec_ = MakeSpec({{5}});
  const auto with_buffer = [&](std::size_t bytes) {
    client::Contents contents = Ramps();
    v1::ModelBuffer& buffer = contents.buffers.emplace_back();
    buffer.set_name("queue");
    buffer.set_dtype(v1::U8);
    buffer.add_shape(static_cast<std::int64_t>(bytes));
    buffer.set_data(std::string(bytes, 'x'));
    return contents;
  };
  const auto is_refused = [](const auto& result) {
    return Fails(result, StatusCode::kResourceExhausted, "--memory-limit");
  };
  const Trainer first = Job::Attach(Options(), spec_, with_buffer(2560 * kKiB)).value();
  EXPECT_GT(Admin().GetStatus()->shards(0).reserved_bytes(), 2 * kMiB);

  client::JobOptions second = Options();
  second.name = "second";
  EXPECT_TRUE(is_refused(Job::Attach(second, spec_, with_buffer(kMiB))));
  v1::JobSpec wordy = spec_;
  (*wordy.mutable_export_files())["notes.txt"] = std::string(kMiB, 'x');
  EXPECT_TRUE(is_refused(Job::Attach(second, wordy, Ramps())));
  EXPECT_TRUE(is_refused(first->Write(with_buffer(4 * kMiB))));
  client::SlotReport report = Report();
  report.trainer_state = std::string(kMiB, 'x');
  EXPECT_TRUE(is_refused(first->Step(report)));
  EXPECT_OK(first->Step(Report()));
}

TEST_F(State, AWriteReachesEveryTrainersCacheAndMayBeMadeByAll) {
  transport_ = "grpc";
  const Trainer first = Attach(0, 2);
  const Trainer second = Attach(1, 2);
  EXPECT_TRUE(Sees(second, kFrozen, 1));
  ASSERT_OK(first->Write(Ramps(5)));
  EXPECT_TRUE(Sees(second, kFrozen, 5));
  ASSERT_OK(Scatter(first, kLarge, 4));
  ASSERT_OK(second->Write(Ramps(5)));
  auto other = StepLater(first);
  ASSERT_OK(second->Step(Report()));
  ASSERT_OK(other.get());
  EXPECT_TRUE(Sees(second, kLarge, 3));
  ASSERT_OK(second->Write(Ramps(5)));  // After a step it is a new write.
  EXPECT_TRUE(Sees(first, kLarge, 5));
}

TEST_F(State, AWriteVoidsGradientsOfTheOldWeightsAndABadOneChangesNothing) {
  const Trainer trainer = Attach();
  client::Contents bad = Ramps(9);
  bad.tensors[kFrozen].memory = Share({1});
  EXPECT_TRUE(Fails(trainer->Write(bad), StatusCode::kInvalidArgument, "'t2'"));
  EXPECT_TRUE(Sees(trainer, kLarge, 1));
  ASSERT_OK(Scatter(trainer, kLarge, 1));
  ASSERT_OK(Job::Open(Options()).value()->Write(Ramps(5)));
  EXPECT_TRUE(Fails(trainer->Step(Report()), StatusCode::kAborted, "wrote the weights"));
  EXPECT_TRUE(Sees(trainer, kLarge, 5));
}

TEST_F(State, AReaderWithoutASlotNeverSeesATornWeight) {
  spec_.set_offload_weights(true);  // Offloading lets every transport read the same job.
  for (const std::string& transport : TestTransports()) {
    transport_ = transport;
    if (transport == "nccl") {
      Stop();
      Start(2);
    }
    const Trainer trainer = Attach();
    const Trainer reader = Job::Open(Options()).value();
    std::atomic<bool> done = false;
    const auto training = std::async(std::launch::async, [&] {
      for (int step = 0; step < (OnGpu() ? 8 : 40); ++step) Train(trainer, 1);
      done = true;
    });
    while (!done) {
      const std::vector<float> weight = ValuesOf(reader->Fetch(kLarge).value());
      ASSERT_TRUE(weight == Ramp(weight.size(), weight[0])) << transport;
    }
    training.wait();
  }
}

TEST_F(State, TheCacheKeepsWeightsUntilTheyChange) {
  transport_ = "grpc";
  const Trainer trainer = Attach();
  const auto read_all = [&] {
    const std::uint64_t before = trainer->traffic().gathered_bytes;
    for (const TensorId tensor : {kLarge, kFrozen, kLarge}) EXPECT_OK(trainer->Fetch(tensor));
    return (trainer->traffic().gathered_bytes - before) / sizeof(float);
  };
  EXPECT_EQ(read_all(), Size(kLarge) + Size(kFrozen));
  EXPECT_EQ(read_all(), 0);
  const Buffer held = trainer->Fetch(kLarge).value();
  Train(trainer, 3);
  EXPECT_EQ(read_all(), Size(kLarge));
  EXPECT_TRUE(ValuesOf(held) == Ramp(Size(kLarge)));
}

TEST_F(State, TheOrderLastSeenIsPrefetchedInBatchesWithinASmallCache) {
  constexpr TensorId kCount = 300;
  spec_ = MakeSpec(std::vector<TensorPlan>(kCount, {1000}));
  transport_ = "grpc";
  client::JobOptions options = Options();
  options.cache_bytes = 100 * 4000UL;
  const Trainer trainer = Attach(options);
  client::Traffic before;
  for (int step = 0; step < 2; ++step) {
    before = trainer->traffic();
    for (TensorId i = 0; i < 2 * kCount; ++i) {
      ASSERT_TRUE(Sees(trainer, i < kCount ? i : (2 * kCount) - 1 - i, 1));
    }
    ASSERT_OK(trainer->Step(Report()));
  }
  const client::Traffic after = trainer->traffic();
  EXPECT_EQ(after.cache_misses - before.cache_misses, 1);
  EXPECT_LT(after.gather_calls - before.gather_calls, 30);
  EXPECT_EQ(after.gathered_bytes - before.gathered_bytes, (kCount + 200) * 4000);
}

TEST_F(State, ATiedEmbeddingStaysCachedWhileTheLayersStreamPast) {
  constexpr TensorId kLayers = 40;
  std::vector<TensorPlan> plans(1 + kLayers, {1000});
  plans[0] = {16'000};
  spec_ = MakeSpec(plans);
  transport_ = "grpc";
  client::JobOptions options = Options();
  options.cache_bytes = 20 * 4000UL;
  const Trainer trainer = Attach(options);
  std::uint64_t before = 0;
  for (int step = 0; step < 3; ++step) {
    before = trainer->traffic().gathered_bytes;
    for (TensorId i = 0; i <= kLayers; ++i) ASSERT_TRUE(Sees(trainer, i, 1));
    ASSERT_TRUE(Sees(trainer, 0, 1));
    for (TensorId i = kLayers; i > 0; --i) ASSERT_TRUE(Sees(trainer, i, 1));
    ASSERT_OK(trainer->Write(Ramps()));
    ASSERT_OK(trainer->Step(Report()));
  }
  EXPECT_LE(trainer->traffic().gathered_bytes - before, (16 + (2 * kLayers)) * 4000);
}

TEST_F(State, ACacheTooSmallForTheModelKeepsNoSpentWeight) {
  constexpr TensorId kCount = 12;
  spec_ = MakeSpec(std::vector<TensorPlan>(kCount, {1000}));
  transport_ = "grpc";
  client::JobOptions options = Options();
  options.cache_bytes = 10 * 4000UL;
  const Trainer trainer = Attach(options);
  for (int step = 0; step < 2; ++step) {
    std::vector<std::weak_ptr<const void>> copies;
    copies.reserve(kCount);
    for (TensorId i = 0; i < kCount; ++i) copies.push_back(trainer->Fetch(i).value().owner);
    // In the first step nothing is known to be spent. A link may still be letting go of a batch.
    const auto kept = std::ranges::count(copies, false, &std::weak_ptr<const void>::expired);
    EXPECT_EQ(kept >= 10, step == 0) << kept;
    ASSERT_OK(trainer->Step(Report()));
  }
}

TEST_F(State, SharedMemoryReadsCopyNothing) {
  if (OnGpu()) GTEST_SKIP() << "only the host computes on the mapping";
  transport_ = "shm";
  const Trainer trainer = Attach();
  Train(trainer, 3);
  EXPECT_TRUE(Sees(trainer, kLarge, -2));
  EXPECT_EQ(trainer->traffic().gathered_bytes, 0);
}

TEST_F(State, ARestoreBringsBackWeightsStepAndTrainerState) {
  const Trainer trainer = Attach();
  client::SlotReport report = Report();
  report.trainer_state = "first";
  ASSERT_OK(Scatter(trainer, kLarge, 3));
  ASSERT_OK(trainer->Step(report));
  ASSERT_OK(trainer->Snapshot("a"));
  ASSERT_OK(trainer->Snapshot("a"));
  Train(trainer, 5);
  EXPECT_TRUE(Fails(trainer->Snapshot("a"), StatusCode::kAlreadyExists, "of step 1"));

  ASSERT_OK(trainer->Restore("a", /*weights_only=*/true));
  EXPECT_TRUE(Sees(trainer, kLarge, -2));
  EXPECT_EQ(trainer->step(), 2);
  ASSERT_OK(trainer->Restore("a"));
  EXPECT_EQ(trainer->step(), 1);
  EXPECT_THAT(trainer->ReadState()->trainer_states(), testing::ElementsAre("first"));
  EXPECT_EQ(Admin().GetHistory("job")->steps_size(), 1);
  EXPECT_TRUE(Fails(trainer->Restore("b"), StatusCode::kNotFound, "no snapshot 'b'"));
  Train(trainer, 1);
  EXPECT_TRUE(Sees(trainer, kLarge, -3));
}

TEST_F(State, ABackgroundSnapshotIsCutBeforeTheNextStep) {
  const Trainer trainer = Attach();
  ASSERT_OK(trainer->Snapshot("start", /*wait=*/false));
  Train(trainer, 5);
  ASSERT_OK(trainer->Restore("start"));
  EXPECT_TRUE(Sees(trainer, kLarge, 1));
}

TEST_F(State, FrozenTensorsAreSavedAgainOnlyAfterAWrite) {
  const Trainer trainer = Attach();
  const auto files = [&] {
    return std::ranges::count_if(
        ListDirectory(directory_ / "0/snapshots/jobs/job/files").value(),
        [](const std::string& name) { return name.starts_with("frozen-"); });
  };
  ASSERT_OK(trainer->Snapshot("a"));
  EXPECT_EQ(files(), 2);
  Train(trainer, 1);
  client::Contents trainable = Ramps(3);
  trainable.tensors.resize(1);
  ASSERT_OK(trainer->Write(trainable));
  ASSERT_OK(trainer->Restore("a", /*weights_only=*/true));
  ASSERT_OK(trainer->Snapshot("b"));
  EXPECT_EQ(files(), 2);
  ASSERT_OK(trainer->Write(Ramps(7)));
  ASSERT_OK(trainer->Snapshot("c"));
  ASSERT_OK(Admin().DeleteSnapshot("job", "a"));
  ASSERT_OK(trainer->Restore("b"));
  EXPECT_TRUE(Sees(trainer, kFrozen, 1));
  ASSERT_OK(trainer->Restore("c"));
  EXPECT_TRUE(Sees(trainer, kFrozen, 7));
}

TEST_F(State, AStoppedClusterComesBackOnAnyShardCountEvenWithoutItsCatalog) {
  float expected = 1;
  for (const std::uint32_t shards : {3, 1, 2}) {
    Train(Attach(), 2);
    expected -= 2;
    Stop();
    if (shards == 1) std::filesystem::remove_all(directory_ / "0/catalog");
    Start(shards);
    EXPECT_TRUE(Sees(Attach(), kLarge, expected));
    EXPECT_EQ(Admin().ListSnapshots("job")->snapshots_size(), 2);
  }
  EXPECT_EQ(Attach()->step(), 3);
}

}  // namespace
}  // namespace paramd::test
