// What every transport must do.
#include <csignal>
#include <limits>

#include "tests/cc/transport/shard_fixture.h"

namespace paramd::test {
namespace {

using absl::StatusCode;
using std::chrono_literals::operator""ms;  // NOLINT(misc-unused-using-decls): it misses literals.

std::vector<Layout> Layouts() {
  if (!OnGpu()) return {{"grpc", "grpc"}, {"shm", "shm"}};
  return {{"grpc", "grpc", true, true},
          {"grpc_to_cpu_shard", "grpc", true, false},
          {"grpc_from_cpu_trainer", "grpc", false, true},
          {"shm_offloaded", "shm", true, true, true},
          {"shm_weights_on_gpu", "shm", true, true},
          {"shm_from_cpu_trainer", "shm", false, true},
          {"shm_to_cpu_shard", "shm", true, false},
          {"cuda_ipc", "cuda-ipc", true, true},
          {"cuda_ipc_offloaded", "cuda-ipc", true, true, true},
          {"nccl", "nccl", true, true}};
}

class Conformance : public ShardFixture, public testing::WithParamInterface<Layout> {
 protected:
  void SetUp() override {
    Start(GetParam(), {GetParam().transport});
    if (link_) {
      ASSERT_EQ(link_->route().transport(), GetParam().transport);
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Transports, Conformance, testing::ValuesIn(Layouts()),
                         [](const auto& test) { return test.param.name; });

TEST_P(Conformance, WhatIsWrittenIsGathered) {
  EXPECT_TRUE(Read(kLargeId) == Ramp(kLarge));
  EXPECT_EQ(Read(kSmallId), Ramp(kSmall));
  EXPECT_EQ(Read(kFrozenId), Ramp(kSmall));
}

TEST_P(Conformance, ASixteenBitWeightIsItsMasterRounded) {
  Advance(1, 1, /*writable=*/true);
  ASSERT_OK(link_->Write(stamp_, v1::WEIGHT, {Whole(kHalfId, {1.001F, -2})}, {}).Wait());
  Advance(0, 0);
  EXPECT_EQ(Read(kHalfId, v1::MASTER), std::vector<float>({1.001F, -2}));
  const Transfer half{PieceOf(kHalfId), v1::BF16, Share<std::uint16_t>({0, 0})};
  ASSERT_OK(link_->Gather(stamp_, v1::WEIGHT, {half}, {}).Wait());
  const auto* bits = half.memory.view.KernelArgument<std::uint16_t>();
  EXPECT_EQ(std::vector(bits, bits + 2), std::vector<std::uint16_t>({0x3f80, 0xc000}));
}

TEST_P(Conformance, GradientsSumOverSlotsCallsAndDtypes) {
  const Completion first = Scatter(stamp_, {Whole(kLargeId, Ramp(kLarge, 2))}, 0);
  const Transfer ones{PieceOf(kSmallId), v1::BF16,
                      Share(std::vector<std::uint16_t>(kSmall, 0x3f80))};
  ASSERT_OK(Scatter(stamp_,
                    {ones, Whole(kSmallId, Ramp(kSmall)), Whole(kSmallId, Ramp(kSmall, 0)),
                     Whole(kLargeId, Ramp(kLarge, 3))},
                    1)
                .Wait());
  ASSERT_OK(first.Wait());
  Step({kLargeId, kSmallId}, {12, 15});
  EXPECT_TRUE(Read(kLargeId) == Ramp(kLarge, -4));
  EXPECT_EQ(Read(kSmallId), std::vector<float>(kSmall, -1));
}

TEST_P(Conformance, TheSealAnswersWithTheSumOfSquares) {
  ASSERT_OK(Scatter(stamp_, {Whole(kSmallId, Ramp(kSmall))}).Wait());
  ASSERT_OK(Seal({kSmallId}, {1}));
  EXPECT_EQ(answer_.sum_squares(), 140);
  EXPECT_TRUE(Fails(Scatter(stamp_, {Whole(kSmallId, Ramp(kSmall))}).Wait(), StatusCode::kAborted,
                    "is over"));
}

TEST_P(Conformance, AVoidAttemptLeavesNothingInTheSums) {
  const v1::Stamp old = stamp_;
  const std::vector<float> poison(kSmall, std::numeric_limits<float>::quiet_NaN());
  ASSERT_OK(Scatter(old, {Whole(kSmallId, poison)}).Wait());
  Advance(1, 0);
  EXPECT_TRUE(Fails(Scatter(old, {Whole(kSmallId, poison)}).Wait(), StatusCode::kAborted, "over"));
  ASSERT_OK(Scatter(stamp_, {Whole(kSmallId, Ramp(kSmall, 3))}).Wait());
  Step({kSmallId}, {1});
  EXPECT_EQ(Read(kSmallId), Ramp(kSmall, -2));
}

TEST_P(Conformance, AReadOfAnOldVersionPassesOnlyWhereNothingChanged) {
  const v1::Stamp old = stamp_;
  ASSERT_OK(Scatter(stamp_, {Whole(kSmallId, Ramp(kSmall))}).Wait());
  Step({kSmallId}, {1});
  EXPECT_TRUE(Fails(link_->Gather(old, v1::WEIGHT, {Whole(kSmallId, Ramp(kSmall))}, {}).Wait(),
                    StatusCode::kAborted, "'t1' has changed"));
  EXPECT_TRUE(Fails(link_->Confirm(old, {PieceOf(kSmallId)}).Wait(), StatusCode::kAborted,
                    "'t1' has changed"));
  EXPECT_OK(link_->Confirm(old, {PieceOf(kFrozenId)}).Wait());
}

TEST_P(Conformance, EarlyRequestsWaitForTheirStamp) {
  const Transfer into = Whole(kSmallId, std::vector<float>(kSmall));
  ASSERT_OK(Scatter(stamp_, {Whole(kSmallId, Ramp(kSmall, 3))}).Wait());
  const Completion gather = link_->Gather(Ahead(1, 1), v1::WEIGHT, {into}, {});
  const Completion scatter = Scatter(Ahead(1, 1), {Whole(kLargeId, Ramp(kLarge))});
  EXPECT_FALSE(gather.Poll(50ms) || scatter.Poll());
  Step({kSmallId}, {1});
  ASSERT_OK(gather.Wait());
  EXPECT_EQ(ValuesOf(into.memory), Ramp(kSmall, -2));
  ASSERT_OK(scatter.Wait());
  EXPECT_OK(Seal({kLargeId}, {12}));
}

TEST_P(Conformance, AnotherEpochOrAnUngrantedWriteChangesNothing) {
  v1::Stamp foreign = stamp_;
  foreign.mutable_epoch()->set_id(5);
  EXPECT_TRUE(Fails(Scatter(foreign, {Whole(kSmallId, Ramp(kSmall))}).Wait(), StatusCode::kAborted,
                    "another job or epoch"));
  EXPECT_TRUE(Fails(link_->Write(stamp_, v1::WEIGHT, {Whole(kSmallId, Ramp(kSmall, 9))}, {}).Wait(),
                    StatusCode::kAborted, "no write was granted"));
  EXPECT_OK(Seal({}, {0}));
  EXPECT_EQ(Read(kSmallId), Ramp(kSmall));
}

TEST_P(Conformance, ABadRangeRefusesItsWholeFrame) {
  const auto with = [&](const Piece& piece) {
    const Transfer bad{&piece, v1::F32, Share(Ramp(piece.count))};
    return Scatter(stamp_, {Whole(kSmallId, Ramp(kSmall)), bad}).Wait();
  };
  constexpr StatusCode kInvalid = StatusCode::kInvalidArgument;
  EXPECT_TRUE(Fails(with({.tensor = 9, .count = 1}), kInvalid, "there is no tensor 9"));
  EXPECT_TRUE(Fails(with({.tensor = kSmallId, .count = 8}), kInvalid, "7 elements of 't1'"));
  EXPECT_TRUE(Fails(with({.tensor = kSmallId, .offset = ~0ULL, .count = 2}), kInvalid, "'t1'"));
  EXPECT_TRUE(Fails(with({.tensor = kLargeId, .offset = 1, .count = 2}), kInvalid, "whole chunk"));
  EXPECT_TRUE(Fails(with({.tensor = kFrozenId, .count = kSmall}), kInvalid, "'t2' is frozen"));
  EXPECT_OK(Seal({}, {0}));
}

TEST_P(Conformance, TheSealNoticesMissingAndUnreportedGradients) {
  ASSERT_OK(Scatter(stamp_, {Whole(kSmallId, Ramp(kSmall))}).Wait());
  EXPECT_TRUE(Fails(Seal({kSmallId}, {2}), StatusCode::kDataLoss, "sent 2 chunks, but 1 arrived"));
  EXPECT_TRUE(Fails(Seal({kLargeId, kSmallId}, {1}), StatusCode::kDataLoss, "'t0' is incomplete"));
  EXPECT_TRUE(Fails(Seal({}, {1}), StatusCode::kDataLoss, "no slot reported"));
}

TEST_P(Conformance, MemoryIsTouchedOnlyAfterItsEventAndThenLetGo) {
  const std::unique_ptr<Stream> stream = device_->NewStream();
  const Buffer produced = Whole(kSmallId, Ramp(kSmall, 3)).memory;
  Transfer gradient = Whole(kSmallId, std::vector<float>(kSmall));
  const std::weak_ptr<const void> alive = gradient.memory.owner;
  stream->Copy(gradient.memory.view, produced.view);
  ASSERT_OK(link_->Scatter(stamp_, 0, {std::exchange(gradient, {})}, stream->Record()).Wait());
  Step({kSmallId}, {1});

  const Transfer into = Whole(kSmallId, std::vector<float>(kSmall));
  // This queued copy stands for the memory's previous use.
  stream->Copy(into.memory.view, produced.view);
  ASSERT_OK(link_->Gather(stamp_, v1::WEIGHT, {into}, stream->Record()).Wait());
  ASSERT_OK(stream->Record().Wait());
  EXPECT_EQ(ValuesOf(into.memory), Ramp(kSmall, -2));
  link_.reset();
  EXPECT_TRUE(alive.expired());
}

TEST_P(Conformance, ALostShardFailsWaitingAndLaterCalls) {
  const Completion waiting = link_->Confirm(Ahead(1, 1), {PieceOf(kSmallId)});
  shard_.reset();
  EXPECT_TRUE(Fails(waiting.Wait(), StatusCode::kUnavailable, address_));
  EXPECT_TRUE(Fails(Scatter(stamp_, {Whole(kLargeId, Ramp(kLarge))}).Wait(),
                    StatusCode::kUnavailable, address_));
}

TEST_P(Conformance, ADroppedJobFailsWaitingCalls) {
  const Completion waiting = link_->Confirm(Ahead(1, 1), {PieceOf(kSmallId)});
  v1::Command drop;
  drop.mutable_drop();
  ASSERT_OK(Run(drop));
  EXPECT_TRUE(Fails(waiting.Wait(), StatusCode::kUnavailable, "job"));
}

TEST_P(Conformance, MoreThanTheRingHoldsMovesBothWaysAtOnce) {
  constexpr int kCopies = 7;  // This fills three slots of NCCL's ring, and the others many times.
  const Transfer gradient = Whole(kLargeId, Ramp(kLarge));
  std::vector<Transfer> weights;
  weights.reserve(kCopies);
  for (int i = 0; i < kCopies; ++i) weights.push_back(Whole(kLargeId, std::vector<float>(kLarge)));
  const Completion scatter = Scatter(stamp_, std::vector(kCopies, gradient));
  ASSERT_OK(link_->Gather(stamp_, v1::WEIGHT, weights, {}).Wait());
  ASSERT_OK(scatter.Wait());
  for (const Transfer& weight : weights) EXPECT_TRUE(ValuesOf(weight.memory) == Ramp(kLarge));
  Step({kLargeId}, {12UL * kCopies});
  EXPECT_TRUE(Read(kLargeId) == Ramp(kLarge, 1 - kCopies));
}

TEST_P(Conformance, NoSlotIsReusedBeforeItsGradientIsAddedEvenAfterRefusals) {
  const v1::Stamp old = stamp_;
  Advance(1, 0);
  constexpr int kFrames = 30;
  for (int frame = 1; frame <= kFrames; ++frame) {
    ASSERT_OK(Scatter(stamp_, {Whole(kSmallId, Ramp(kSmall, static_cast<float>(frame)))}).Wait());
    for (int refused = 0; refused < frame % 7; ++refused) {
      EXPECT_FALSE(Scatter(old, {Whole(kSmallId, Ramp(kSmall, 1000))}).Wait().ok());
    }
  }
  Step({kSmallId}, {kFrames});
  EXPECT_EQ(Read(kSmallId), Ramp(kSmall, 1 - 465));
}

TEST_P(Conformance, PulledWeightsAreThereOnceTheirQueuedWorkIs) {
  for (int pull = 0; pull < 2; ++pull) {  // The second knows that the shard has settled.
    const Transfer into = Whole(kLargeId, std::vector<float>(kLarge));
    const Completion pulled = link_->Pull(stamp_, {into}, {});
    ASSERT_OK(pulled.Wait());
    for (const Event& copied : pulled.queued_work()) ASSERT_OK(copied.Wait());
    EXPECT_TRUE(ValuesOf(into.memory) == Ramp(kLarge));
  }
}

TEST_P(Conformance, AShardThatDiesInMidTransferFailsIt) {
  shard_->Signal(SIGSTOP);
  const Completion scatter = Scatter(stamp_, {Whole(kLargeId, Ramp(kLarge))});
  const Completion gather = link_->Gather(stamp_, v1::WEIGHT, {Whole(kLargeId, Ramp(kLarge))}, {});
  EXPECT_FALSE(scatter.Poll(100ms) || gather.Poll());
  shard_.reset();
  EXPECT_TRUE(Fails(scatter.Wait(), StatusCode::kUnavailable, ""));
  EXPECT_TRUE(Fails(gather.Wait(), StatusCode::kUnavailable, ""));
}

TEST_P(Conformance, ATrainerThatLeavesInMidTransferHarmsNoOther) {
  const Completion cut_off = Scatter(stamp_, std::vector(4, Whole(kLargeId, Ramp(kLarge))));
  link_ = Connect(address_, GetParam().transport, NewCaller()).value();
  EXPECT_TRUE(cut_off.Poll());
  Advance(1, 0);
  ASSERT_OK(Scatter(stamp_, {Whole(kLargeId, Ramp(kLarge, 3))}).Wait());
  Step({kLargeId}, {12});
  EXPECT_TRUE(Read(kLargeId) == Ramp(kLarge, -2));
}

}  // namespace
}  // namespace paramd::test
