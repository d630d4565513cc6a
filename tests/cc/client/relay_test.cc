// Trainers whose node has shard 0, which relays the others.
#include "tests/cc/client/cluster.h"

namespace paramd::test {
namespace {

class Relayed : public ClusterTest {
 protected:
  void SetUp() override {
    near_shards_ = 1;
    Start(3);
  }

  void Backward(const Trainer& trainer, float factor) const {
    for (const TensorId tensor : {kSmall, kLarge}) ASSERT_OK(Scatter(trainer, tensor, factor));
  }
};

TEST_F(Relayed, RanksSeeEachStepOfAnyNumberOfGradients) {
  const Trainer first = Attach(0, 2);
  const Trainer second = Attach(1, 2);
  EXPECT_EQ(first->routes().back().transport(), "relay");
  float factor = 1;
  for (const int passes : {1, 1, 3, 3, 0, 0, 2}) {
    Backward(first, 1);
    for (int pass = 0; pass < passes; ++pass) Backward(second, 2);
    auto later = StepLater(first);
    ASSERT_OK(second->Step(Report()));
    ASSERT_OK(later.get());
    factor -= static_cast<float>(1 + (2 * passes)) / 2;
    for (const Trainer* trainer : {&first, &second}) {
      EXPECT_TRUE(Sees(*trainer, kLarge, factor));
      EXPECT_TRUE(Sees(*trainer, kSmall, factor));
      EXPECT_TRUE(Sees(*trainer, kFrozen, 1));
    }
  }
}

TEST_F(Relayed, OneFrameMayHaveAChunkTwice) {
  const Trainer trainer = Attach();
  float factor = 1;
  for (const int copies : {1, 2, 2}) {
    for (int copy = 0; copy < copies; ++copy) ASSERT_OK(Scatter(trainer, kSmall, 1));
    ASSERT_OK(trainer->Step(Report()));
    factor -= static_cast<float>(copies);
    EXPECT_TRUE(Sees(trainer, kSmall, factor));
  }
}

TEST_F(Relayed, ALostTrainersGradientsNeverCommit) {
  const Trainer survivor = Attach();
  for (std::uint64_t step = 0; step < 3; ++step) {
    Trainer lost = Attach();
    ASSERT_OK(lost->NextSlot(1, step + 1));
    Backward(lost, 100);
    lost.reset();
    while (survivor->NextSlot(1, step + 1).value()) {
      Backward(survivor, 1);
      ASSERT_OK(survivor->FinishSlot(Report()));
    }
    survivor->LeaveSlots();
    EXPECT_TRUE(Sees(survivor, kLarge, -static_cast<float>(step)));
  }
}

// It holds no slot, so updates overtake the mirror's fetches, and those overtake its own copies.
TEST_F(Relayed, AnOnlookerNeverSeesHalfAnUpdate) {
  constexpr int kSteps = 20;
  const Trainer onlooker = Attach();
  const Trainer trainer = Attach();
  ASSERT_OK(onlooker->NextSlot(1, 0));
  onlooker->LeaveSlots();
  auto training = std::async(std::launch::async, [&] {
    while (trainer->NextSlot(1, kSteps).value()) {
      Backward(trainer, -1);
      ASSERT_OK(trainer->FinishSlot(Report()));
    }
  });
  for (float factor = 0; factor <= kSteps;) {
    const std::vector<float> values = ValuesOf(onlooker->Fetch(kLarge).value());
    factor = values.back() / Ramp(values.size()).back();
    ASSERT_EQ(values, Ramp(values.size(), factor));
  }
  training.get();
}

}  // namespace
}  // namespace paramd::test
