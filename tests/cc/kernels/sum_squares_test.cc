#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "kernels/cpu/optimizer.h"
#include "kernels/reference/optimizer.h"
#include "tests/cc/kernels/fixture.h"

namespace paramd::kernels {
namespace {

using Limits = std::numeric_limits<float>;

// Sums of doubles in different orders; far tighter than anything a float accumulator could meet.
constexpr double kRelativeError = 1e-11;

double SumSquaresOf(std::span<const NormSegment> segments, cpu::ThreadPool& pool) {
  std::vector<double> dirty_workspace(cpu::SumSquaresWorkspace(segments), Limits::quiet_NaN());
  return cpu::SumSquares(segments, dirty_workspace, pool);
}

double SumSquaresOf(const Array& values, cpu::ThreadPool& pool) {
  const NormSegment segment{values.floats(), values.count()};
  return SumSquaresOf({&segment, 1}, pool);
}

using SumSquaresTest = OnEveryTarget;
INSTANTIATE_ON_EVERY_TARGET(SumSquaresTest);

TEST_P(SumSquaresTest, OfNothingIsZero) {
  EXPECT_EQ(SumSquaresOf(std::span<const NormSegment>(), pool()), 0);
}

TEST_P(SumSquaresTest, MatchesTheReferenceAtEveryLengthAndAlignment) {
  for (const std::size_t count : kEdgeCounts) {
    for (const std::size_t offset : {0, 1, 3}) {
      const Array values = Array::Random(FloatType::kF32, count, 1, offset);
      const double expected = reference::SumSquares({values.floats(), count});
      EXPECT_NEAR(SumSquaresOf(values, pool()), expected, expected * kRelativeError);
    }
  }
}

TEST_P(SumSquaresTest, StaysAccurateOverAHundredMillionElements) {
  const Array values = Array::Random(FloatType::kF32, 100'000, 1);
  const std::vector<NormSegment> segments(1000, {values.floats(), values.count()});
  const double expected = 1000 * reference::SumSquares(segments[0]);
  EXPECT_NEAR(SumSquaresOf(segments, pool()), expected, expected * kRelativeError);
}

TEST_P(SumSquaresTest, NeitherOverflowsNorUnderflows) {
  for (const float value : {Limits::max(), Limits::min(), Limits::denorm_min()}) {
    const double expected = 99.0 * value * value;
    EXPECT_NEAR(SumSquaresOf(Array::Of(std::vector(99, value)), pool()), expected,
                expected * kRelativeError);
  }
}

TEST_P(SumSquaresTest, OneNonFiniteValueShowsWhereverItIs) {
  for (const float bad : {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity()}) {
    for (std::size_t i = 0; i < 67; ++i) {
      Array values(FloatType::kF32, 67);
      values.Set(i, bad);
      EXPECT_FALSE(std::isfinite(SumSquaresOf(values, pool()))) << i;
    }
  }
}

TEST_P(SumSquaresTest, DoesNotDependOnTheThreadCount) {
  const Array values = Array::Random(FloatType::kF32, kThreadedCount, 1);
  std::vector<NormSegment> segments;
  for (std::size_t count = values.count(); count > 0; count = count * 3 / 4) {
    segments.push_back({values.floats(), count});
  }
  cpu::ThreadPool alone(1);
  const double expected = SumSquaresOf(segments, alone);
  for (const int threads : {2, 3, 8}) {
    cpu::ThreadPool several(threads);
    EXPECT_EQ(SumSquaresOf(segments, several), expected);
  }
}

}  // namespace
}  // namespace paramd::kernels
