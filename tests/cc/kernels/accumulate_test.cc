#include <gtest/gtest.h>

#include <limits>
#include <vector>

#include "kernels/reference/optimizer.h"
#include "tests/cc/kernels/fixture.h"

namespace paramd::kernels {
namespace {

class AccumulateTest : public OnEveryBackend {
 protected:
  // Also checks the result against the reference.
  Array Accumulated(const Array& gradient, Array sum, bool first) {
    Array expected = sum;
    AccumulateSegment segment{gradient.data(), gradient.type(), sum.floats(), sum.count(), first};
    backend().Run({segment});
    segment.sum = expected.floats();
    reference::Accumulate(segment);
    EXPECT_TRUE(Identical(sum, expected));
    return sum;
  }
};
INSTANTIATE_ON_EVERY_BACKEND(AccumulateTest);

TEST_P(AccumulateTest, MatchesTheReferenceAtEveryLengthAndAlignment) {
  for (const FloatType type : kFloatTypes) {
    for (const std::size_t count : kEdgeCounts) {
      for (const std::size_t offset : {0, 1, 3}) {
        for (const bool first : {false, true}) {
          Accumulated(Array::Random(type, count, 1, offset),
                      Array::Random(FloatType::kF32, count, 2, 2 * offset), first);
        }
      }
    }
  }
}

TEST_P(AccumulateTest, MatchesTheReferenceAcrossThreads) {
  const Array gradient = Array::Random(FloatType::kBF16, kThreadedCount, 1);
  const Array sum = Array::Random(FloatType::kF32, kThreadedCount, 2);
  for (const bool first : {false, true}) Accumulated(gradient, sum, first);
}

TEST_P(AccumulateTest, TheFirstGradientReplacesEvenANan) {
  const Array gradient = Array::Random(FloatType::kF32, 33, 1);
  const Array stale = Array::Of(std::vector(33, std::numeric_limits<float>::quiet_NaN()));
  EXPECT_TRUE(Identical(Accumulated(gradient, stale, true), gradient));
}

TEST_P(AccumulateTest, LaterGradientsAdd) {
  EXPECT_TRUE(
      Identical(Accumulated(Array::Of({1, -2}), Array::Of({0.5, 8}), false), Array::Of({1.5, 6})));
}

}  // namespace
}  // namespace paramd::kernels
