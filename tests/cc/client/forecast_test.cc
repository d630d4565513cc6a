#include "client/forecast.h"

#include <gmock/gmock.h>

#include "core/limits.h"
#include "tests/cc/tensors.h"

namespace paramd::test {
namespace {

using client::Forecast;
using testing::ElementsAre;

class Forecasts : public testing::Test {
 protected:
  // Returns how many of the fetches were not the one predicted.
  int Surprises(const std::vector<TensorId>& fetches) {
    int surprises = 0;
    for (const TensorId tensor : fetches) {
      surprises += forecast_.Upcoming(1) == std::vector{tensor} ? 0 : 1;
      last_due_ = forecast_.Observe(tensor);
    }
    return surprises;
  }

  int Step(const std::vector<TensorId>& fetches) {
    const int surprises = Surprises(fetches);
    forecast_.EndStep();
    return surprises;
  }

  // Two layers of three tensors, each of which is recomputed before its backward pass.
  const std::vector<TensorId> checkpointed_ = {0, 1, 2, 3, 4, 5, 6, 3, 4, 5, 4, 3, 0, 1, 2, 1, 0};
  const v1::JobSpec spec_ = MakeSpec({{1}, {1}, {1}, {1}, {1}, {1}, {1}, {1, false}});
  Forecast forecast_{spec_};
  client::Due last_due_ = 0;
};

TEST_F(Forecasts, RecomputationIsToldFromTheForwardPass) {
  Step(checkpointed_);
  for (int step = 0; step < 5; ++step) EXPECT_EQ(Step(checkpointed_), 0);
}

TEST_F(Forecasts, TheFirstStepLearnsFromItsOwnMicroBatches) {
  const std::vector<TensorId> batch = {0, 1, 2, 3, 2, 1};
  Surprises(batch);
  EXPECT_EQ(Surprises(batch), 2);
  EXPECT_EQ(Surprises(batch), 0);
}

TEST_F(Forecasts, AStepThatWasCutShortOrSkipsTensorsCostsFewSurprises) {
  Step(checkpointed_);
  Step({0, 1, 2});
  EXPECT_EQ(Step(checkpointed_), 1);
  EXPECT_EQ(Step({0, 2, 3, 4, 5, 6, 3, 4, 5, 4, 3, 0, 1, 2, 1, 0}), 2);
}

TEST_F(Forecasts, OnlyATrainedTensorIsSpentAndOnlyAfterItsLastUse) {
  Step({0, 1, 0, 1, 7});
  Surprises({0, 1});
  EXPECT_EQ(last_due_, forecast_.now() + 2);
  EXPECT_THAT(forecast_.Upcoming(9), ElementsAre(0, 1, 7));
  Surprises({0, 1});
  EXPECT_GE(last_due_, Forecast::kSpent);
  Surprises({7});
  EXPECT_LT(last_due_, Forecast::kUnknown);
}

TEST_F(Forecasts, AReaderIsPredictedForEver) {
  Surprises({0, 1, 2, 0, 1, 2});
  int surprises = 0;
  for (int pass = 0; pass < 100'000; ++pass) surprises += Surprises({0, 1, 2});
  EXPECT_EQ(surprises, 0);
  EXPECT_THAT(forecast_.Upcoming(5), ElementsAre(0, 1, 2, 0, 1));
}

TEST(DefaultCache, GrowsWithTheModelButLeavesMostOfTheFreeMemory) {
  EXPECT_EQ(DefaultCacheBytes(kMiB, 64 * kGiB), kGiB);
  EXPECT_EQ(DefaultCacheBytes(60 * kGiB, 64 * kGiB), 5 * kGiB);
  EXPECT_EQ(DefaultCacheBytes(60 * kGiB, 16 * kGiB), 2 * kGiB);
}

}  // namespace
}  // namespace paramd::test
