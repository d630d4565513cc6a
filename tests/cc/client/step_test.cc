// Steps, and what voids them.
#include <atomic>
#include <cmath>
#include <limits>
#include <tuple>

#include "tests/cc/client/cluster.h"

namespace paramd::test {
namespace {

using absl::StatusCode;

class Layouts : public ClusterTest,
                public testing::WithParamInterface<std::tuple<std::string, int, int>> {};

INSTANTIATE_TEST_SUITE_P(All, Layouts,
                         testing::Combine(testing::ValuesIn(TestTransports()),
                                          testing::Values(1, 3), testing::Values(1, 2, 4)));

TEST_P(Layouts, AStepAppliesTheMeanGradient) {
  const auto& [transport, shards, world_size] = GetParam();
  transport_ = transport;
  Start(shards);
  std::vector<std::future<void>> ranks;
  ranks.reserve(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    ranks.push_back(std::async(std::launch::async, [this, rank, size = world_size] {
      const Trainer trainer = Attach(rank, size);
      for (int step = 1; step <= 3; ++step) {
        ASSERT_OK(Scatter(trainer, kLarge, 2));
        if (rank == 0) {
          ASSERT_OK(Scatter(trainer, kSmall, static_cast<float>(size)));
        }
        ASSERT_OK(trainer->Step(Report()));
        EXPECT_EQ(trainer->step(), step);
        EXPECT_TRUE(Sees(trainer, kLarge, static_cast<float>(1 - (2 * step))));
        EXPECT_TRUE(Sees(trainer, kSmall, static_cast<float>(1 - step)));
        EXPECT_TRUE(Sees(trainer, kFrozen, 1));
      }
    }));
  }
}

class Steps : public ClusterTest {
 protected:
  void SetUp() override {
    Start(2);
    first_ = Attach(0, 2);
    second_ = Attach(1, 2);
  }

  void ExpectACleanStep() {
    ASSERT_OK(Scatter(first_, kLarge, 2));
    ASSERT_OK(Scatter(second_, kLarge, 4));
    auto other = StepLater(first_);
    ASSERT_OK(second_->Step(Report()));
    ASSERT_OK(other.get());
    EXPECT_TRUE(Sees(first_, kLarge, -2));
  }

  Trainer first_;
  Trainer second_;
};

TEST_F(Steps, ItemsLossScaleAndClippingScaleTheGradient) {
  ASSERT_OK(first_->Scatter(kSmall, v1::F32, Share({96, 0, 0, 0, 0})));
  ASSERT_OK(second_->Scatter(kSmall, v1::F32, Share({0, 128, 0, 0, 0})));
  client::SlotReport report{.groups = {Rate(1)}, .max_grad_norm = 1, .loss_scale = 4, .items = 1};
  auto other = StepLater(first_, report);
  report.items = 7;
  const absl::StatusOr<v1::StepOutcome> outcome = second_->Step(report);
  ASSERT_OK(outcome);
  ASSERT_OK(other.get());
  EXPECT_EQ(outcome->grad_norm(), 5);
  EXPECT_EQ(outcome->items(), 8);
  EXPECT_THAT(ValuesOf(first_->Fetch(kSmall).value()),
              testing::Pointwise(testing::FloatNear(1e-6), {0.4F, 1.2F, 3.0F, 4.0F, 5.0F}));
  EXPECT_THAT(first_->ReadState()->tensor_steps(), testing::ElementsAre(0, 1, 0, 0));
}

TEST_F(Steps, OneInfinityOnOneShardSkipsTheStepEverywhere) {
  std::vector<float> gradient = Ramp(Size(kLarge));
  gradient.back() = std::numeric_limits<float>::infinity();
  ASSERT_OK(first_->Scatter(kLarge, v1::F32, Share(gradient)));
  auto other = StepLater(first_);
  EXPECT_TRUE(second_->Step(Report()).value().skipped());
  EXPECT_TRUE(std::isinf(other.get().value().grad_norm()));
  EXPECT_EQ(first_->step(), 1);
  EXPECT_TRUE(Sees(first_, kLarge, 1));
  ExpectACleanStep();
  EXPECT_EQ(Admin().GetHistory("job")->steps_size(), 2);
}

TEST_F(Steps, RanksThatDisagreeAreBothToldAndNothingIsApplied) {
  ASSERT_OK(Scatter(first_, kLarge, 100));
  auto other = StepLater(first_);
  const std::string why = "lr of group 0 is 1 on rank 0, but 0.5 on rank 1";
  EXPECT_TRUE(Fails(second_->Step({.groups = {Rate(0.5)}}), StatusCode::kFailedPrecondition, why));
  EXPECT_TRUE(Fails(other.get(), StatusCode::kFailedPrecondition, why));
  ExpectACleanStep();
}

TEST_F(Steps, ARefusedFinishKeepsTheGradients) {
  ASSERT_OK(Scatter(first_, kSmall, 6));
  EXPECT_TRUE(
      Fails(first_->Step({.groups = {Rate(-1)}}), StatusCode::kInvalidArgument, "lr is -1"));
  ExpectACleanStep();
  EXPECT_TRUE(Sees(first_, kSmall, -2));
}

TEST_F(Steps, ARankThatLeavesInMidStepVoidsItAndItsSuccessorGoesOn) {
  ASSERT_OK(Scatter(first_, kLarge, 100));
  ASSERT_OK(Scatter(second_, kLarge, 100));
  auto other = StepLater(first_);
  AwaitDetail("for rank 1");
  second_->Close();
  EXPECT_TRUE(Fails(other.get(), StatusCode::kAborted, "step 0 was not applied: rank 1"));
  second_ = Attach(1, 2);
  ExpectACleanStep();
}

TEST_F(Steps, ARankThatIsTakenOverIsFencedOut) {
  ASSERT_OK(Scatter(second_, kLarge, 100));
  const Trainer stalled = std::exchange(second_, Attach(1, 2));
  EXPECT_TRUE(Sees(second_, kSmall, 1));
  EXPECT_TRUE(Fails(stalled->Step(Report()), StatusCode::kFailedPrecondition, "taken over"));
  second_.swap(first_);  // Either order.
  ASSERT_OK(second_->ReadState());
  ExpectACleanStep();
}

TEST_F(Steps, AnotherWorldSizeIsRefusedWhileOthersTrain) {
  EXPECT_TRUE(Sees(first_, kSmall, 1));
  EXPECT_TRUE(Fails(Attach(2, 3)->Fetch(kSmall), StatusCode::kFailedPrecondition,
                    "world_size is 3 here, but 2 for rank 0"));
}

TEST_F(Steps, DiscardsByAllRanksAgreeHoweverTheyInterleave) {
  ASSERT_OK(Scatter(first_, kLarge, 100));
  ASSERT_OK(first_->Discard());
  ASSERT_OK(Scatter(first_, kSmall, 6));
  ASSERT_OK(Scatter(second_, kLarge, 100));
  ASSERT_OK(second_->Discard());
  ExpectACleanStep();
  EXPECT_TRUE(Sees(first_, kSmall, -2));
}

TEST_F(Steps, ADiscardByOneRankFailsTheOthers) {
  ASSERT_OK(Scatter(first_, kLarge, 100));
  ASSERT_OK(first_->Discard());
  ASSERT_OK(Scatter(second_, kLarge, 100));
  EXPECT_TRUE(Fails(second_->Step(Report()), StatusCode::kAborted, "rank 0 dropped its gradients"));
  ExpectACleanStep();
}

TEST_F(Steps, DiscardsOfTrainersThatLeftDoNotFailTheirSuccessors) {
  ASSERT_OK(Scatter(first_, kLarge, 100));
  ASSERT_OK(first_->Discard());
  first_->Close();
  first_ = Attach(0, 2);
  ExpectACleanStep();
}

TEST_F(Steps, EndlessAbortsEndInAnError) {
  absl::Status status = absl::AbortedError("");
  for (int tries = 0; tries < 100 && absl::IsAborted(status); ++tries) {
    ASSERT_OK(Scatter(first_, kSmall, 100));
    ASSERT_OK(Scatter(second_, kSmall, 100));
    ASSERT_OK(second_->Abandon());
    status = first_->Step(Report()).status();
  }
  EXPECT_TRUE(Fails(status, StatusCode::kFailedPrecondition, "32 aborted attempts in a row"));
  ExpectACleanStep();
}

TEST_F(Steps, WhatWouldWaitForItsOwnHoldIsRefused) {
  constexpr StatusCode kRefused = StatusCode::kFailedPrecondition;
  ASSERT_OK(first_->WhileHeld([&] {
    EXPECT_TRUE(Fails(first_->Step(Report()), kRefused, "while the job is held"));
    EXPECT_TRUE(Fails(first_->Write(Ramps(2)), kRefused, "while the job is held"));
    EXPECT_TRUE(Fails(first_->Snapshot("a"), kRefused, "while the job is held"));
    EXPECT_TRUE(Fails(first_->Restore("a"), kRefused, "while the job is held"));
    return absl::OkStatus();
  }));
  ExpectACleanStep();
}

TEST_F(Steps, AnInterruptedStepStaysFinishedAndCanBeAwaitedAgain) {
  std::atomic<bool> interrupt = false;
  client::JobOptions options = Options(0, 2);
  options.patience.interrupt = [&] {
    return interrupt ? absl::CancelledError() : absl::OkStatus();
  };
  first_ = Attach(options);
  ASSERT_OK(Scatter(first_, kLarge, 6));
  auto waiting = StepLater(first_);
  AwaitDetail("for rank 1 (not claimed)");
  interrupt = true;
  EXPECT_TRUE(absl::IsCancelled(waiting.get().status()));
  interrupt = false;
  EXPECT_TRUE(Fails(Scatter(first_, kLarge, 1), StatusCode::kFailedPrecondition, "interrupted"));
  ASSERT_OK(second_->Step(Report()));
  EXPECT_EQ(first_->Step(Report()).value().step(), 1);
  EXPECT_TRUE(Sees(first_, kLarge, -2));
  first_.reset();
}

TEST_F(Steps, ATimeoutNamesTheMissingRank) {
  client::JobOptions options = Options(0, 2);
  options.patience.timeout = std::chrono::seconds(2);
  EXPECT_TRUE(Fails(Attach(options)->Step(Report()), StatusCode::kDeadlineExceeded, "for rank 1"));
}

TEST_F(Steps, BadGradientsAreRefusedByName) {
  constexpr StatusCode kInvalid = StatusCode::kInvalidArgument;
  EXPECT_TRUE(Fails(first_->Scatter(kSmall, v1::F32, Share({1})), kInvalid, "'t1' is [5]"));
  EXPECT_TRUE(Fails(first_->Scatter(kSmall, v1::I32, Share(Ramp(5))), kInvalid, "int32"));
  EXPECT_TRUE(Fails(first_->Scatter(4, v1::F32, Share({1})), kInvalid, "no tensor 4"));
  EXPECT_TRUE(Fails(Scatter(first_, kFrozen, 1), kInvalid, "'t2' is frozen"));
  ExpectACleanStep();
}

}  // namespace
}  // namespace paramd::test
