#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <vector>

#include "kernels/reference/optimizer.h"
#include "tests/cc/kernels/fixture.h"

namespace paramd::kernels {
namespace {

using Limits = std::numeric_limits<float>;

// This allows for summing doubles in different orders, but a float accumulator would fail it.
constexpr double kRelativeError = 1e-11;

class SumSquaresTest : public OnEveryBackend {
 protected:
  double SumSquaresOf(const Array& values) {
    return backend().SumSquares({{values.floats(), values.count()}});
  }
};
INSTANTIATE_ON_EVERY_BACKEND(SumSquaresTest);

TEST_P(SumSquaresTest, OfNothingIsZero) { EXPECT_EQ(backend().SumSquares({}), 0); }

TEST_P(SumSquaresTest, MatchesTheReferenceAtEveryLengthAndAlignment) {
  for (const std::size_t count : kEdgeCounts) {
    for (const std::size_t offset : {0, 1, 3}) {
      const Array values = Array::Random(FloatType::kF32, count, 1, offset);
      const double expected = reference::SumSquares({values.floats(), count});
      EXPECT_NEAR(SumSquaresOf(values), expected, expected * kRelativeError);
    }
  }
}

TEST_P(SumSquaresTest, StaysAccurateOverAHundredMillionElements) {
  const Array values = Array::Random(FloatType::kF32, 100'000, 1, /*offset=*/0);
  const std::vector<NormSegment> segments(1000, {values.floats(), values.count()});
  const double expected = 1000 * reference::SumSquares(segments[0]);
  EXPECT_NEAR(backend().SumSquares(segments), expected, expected * kRelativeError);
}

TEST_P(SumSquaresTest, NeitherOverflowsNorUnderflows) {
  for (const float value : {Limits::max(), Limits::min(), Limits::denorm_min()}) {
    const double expected = 99.0 * value * value;
    EXPECT_NEAR(SumSquaresOf(Array::Of(std::vector(99, value))), expected,
                expected * kRelativeError);
  }
}

TEST_P(SumSquaresTest, OneNonFiniteValueShowsWhereverItIs) {
  for (const float bad : {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity()}) {
    for (std::size_t i = 0; i < 67; ++i) {
      Array values(FloatType::kF32, 67);
      values.Set(i, bad);
      EXPECT_FALSE(std::isfinite(SumSquaresOf(values))) << i;
    }
  }
}

}  // namespace
}  // namespace paramd::kernels
