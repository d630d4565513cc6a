// What crosses the network in a step of several micro-batches.
#include "tests/cc/client/cluster.h"

namespace paramd::test {
namespace {

class MicroBatches : public ClusterTest {
 protected:
  void SetUp() override {
    transport_ = "grpc";
    spec_ = MakeSpec({{700'001}, {5}});
    Start(2);
  }

  std::size_t ModelBytes() const { return (Size(kLarge) + Size(kSmall)) * sizeof(float); }

  Trainer AttachWithCache(std::size_t bytes) const {
    client::JobOptions options = Options();
    options.cache_bytes = bytes;
    return Attach(options);
  }

  // Micro-batch i has i Ramps as its gradient.
  void Backward(const Trainer& trainer, int micro_batches, Stream* stream = nullptr) const {
    for (int batch = 1; batch <= micro_batches; ++batch) {
      for (const TensorId tensor : {kLarge, kSmall, kSmall, kLarge}) {
        ASSERT_OK(trainer->Fetch(tensor, stream));
      }
      for (const TensorId tensor : {kSmall, kLarge}) {
        const Buffer gradient = OnDevice(Ramp(Size(tensor), static_cast<float>(batch)));
        ASSERT_OK(trainer->Scatter(tensor, v1::F32, gradient, stream));
      }
    }
  }

  // Takes a step, checks the weights after it, and returns the bytes that it scattered.
  std::uint64_t Step(const Trainer& trainer, int micro_batches, Stream* stream = nullptr) {
    const std::uint64_t before = trainer->traffic().scattered_bytes;
    Backward(trainer, micro_batches, stream);
    EXPECT_OK(trainer->Step(Report()));
    factor_ -= static_cast<float>(micro_batches * (micro_batches + 1)) / 2;
    EXPECT_TRUE(Sees(trainer, kLarge, factor_));
    EXPECT_TRUE(Sees(trainer, kSmall, factor_));
    return trainer->traffic().scattered_bytes - before;
  }

  float factor_ = 1;
};

TEST_F(MicroBatches, WithRoomEachWeightAndGradientCrossesOnce) {
  const Trainer trainer = AttachWithCache(2 * ModelBytes());
  EXPECT_EQ(Step(trainer, 4), 4 * ModelBytes());  // Nothing is expected yet.
  const std::uint64_t gathered = trainer->traffic().gathered_bytes;
  for (int step = 0; step < 3; ++step) EXPECT_EQ(Step(trainer, 4), ModelBytes());
  EXPECT_EQ(trainer->traffic().gathered_bytes - gathered, 3 * ModelBytes());
}

TEST_F(MicroBatches, AWrongGuessLosesNothing) {
  const Trainer trainer = AttachWithCache(2 * ModelBytes());
  Step(trainer, 4);
  EXPECT_EQ(Step(trainer, 2), ModelBytes());
  EXPECT_EQ(Step(trainer, 5), 4 * ModelBytes());  // The sum of two, and three more.
  EXPECT_EQ(Step(trainer, 1), ModelBytes());
  EXPECT_EQ(Step(trainer, 3), 3 * ModelBytes());
}

TEST_F(MicroBatches, SumsGetOnlyWhatTheWeightsLeaveOfTheCache) {
  const Trainer trainer = AttachWithCache(ModelBytes() + 100);
  Step(trainer, 4);
  EXPECT_EQ(Step(trainer, 4), ((4 * Size(kLarge)) + Size(kSmall)) * sizeof(float));
}

TEST_F(MicroBatches, DiscardedSumsAreNotSent) {
  const Trainer trainer = AttachWithCache(2 * ModelBytes());
  Step(trainer, 3);
  // After 2 the sums are still local, and after 3 they are in flight.
  for (const int discarded : {2, 3}) {
    Backward(trainer, discarded);
    ASSERT_OK(trainer->Discard());
    Step(trainer, 3);
  }
}

TEST_F(MicroBatches, TheStreamMayChangeAndLagBehind) {
  const std::unique_ptr<Stream> one = TestDevice()->NewStream();
  const std::unique_ptr<Stream> other = TestDevice()->NewStream();
  const Trainer trainer = AttachWithCache(2 * ModelBytes());
  Step(trainer, 3, one.get());
  EXPECT_EQ(Step(trainer, 3, one.get()), ModelBytes());
  Backward(trainer, 1, one.get());
  factor_ -= 1;
  EXPECT_EQ(Step(trainer, 2, other.get()), ModelBytes());
  EXPECT_EQ(Step(trainer, 2, one.get()), ModelBytes());
}

TEST_F(MicroBatches, NoGradientOutlivesItsStep) {
  const std::unique_ptr<Stream> stream = TestDevice()->NewStream();
  const Trainer trainer = AttachWithCache(2 * ModelBytes());
  Step(trainer, 2);
  const Buffer gradient = OnDevice(Ramp(Size(kLarge)));
  for (int i = 0; i < 2; ++i) ASSERT_OK(trainer->Scatter(kLarge, v1::F32, gradient, stream.get()));
  ASSERT_OK(trainer->Step(Report()));
  EXPECT_EQ(gradient.owner.use_count(), 1);
}

TEST_F(MicroBatches, WithinAHostNothingIsHeldBack) {
  transport_ = "shm";
  const Trainer trainer = AttachWithCache(2 * ModelBytes());
  Step(trainer, 2);
  EXPECT_EQ(Step(trainer, 2), 2 * ModelBytes());
}

}  // namespace
}  // namespace paramd::test
