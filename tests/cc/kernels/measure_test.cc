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

class MeasureTest : public OnEveryBackend {
 protected:
  double SumSquaresOf(const Array& values) {
    return backend().Measure({{values.floats(), values.count()}}, {}).front();
  }
};
INSTANTIATE_ON_EVERY_BACKEND(MeasureTest);

TEST_P(MeasureTest, MatchesTheReferenceForEachSegmentOrderAndClamp) {
  std::vector<Array> arrays;
  arrays.reserve(std::size(kEdgeCounts) + 1);
  for (const std::size_t count : kEdgeCounts) {
    arrays.push_back(Array::Random(FloatType::kF32, count, count, /*offset=*/count % 4));
  }
  arrays.insert(arrays.begin() + 3, Array::Random(FloatType::kF32, kThreadedCount, 1));
  std::vector<NormSegment> segments;
  for (const Array& values : arrays) {
    const Clamp clamp = segments.size() % 2 == 0 ? Clamp{0, 0.5} : Clamp{};
    segments.push_back({values.floats(), values.count(), clamp});
  }
  constexpr double kInfinity = HUGE_VAL;
  for (const double order : {2.0, 1.0, 0.0, 2.5, kInfinity, -kInfinity}) {
    const std::vector<double> partials = backend().Measure(segments, {order});
    for (std::size_t i = 0; i < segments.size(); ++i) {
      const double expected = reference::Measure(segments[i], {order});
      EXPECT_TRUE(partials[i] == expected ||
                  std::abs(partials[i] - expected) <= expected * kRelativeError)
          << "order " << order << ", segment " << i << ": " << partials[i] << ", not " << expected;
    }
  }
}

TEST_P(MeasureTest, GivesTheNormsOfAKnownVector) {
  const Array values = Array::Of({3, 0, -4});
  constexpr double kInfinity = HUGE_VAL;
  for (const auto& [order, expected] :
       {std::pair{2.0, 5.0}, {1, 7}, {0, 2}, {kInfinity, 4}, {-kInfinity, 0}}) {
    const VectorNorm norm{order};
    EXPECT_EQ(norm.Finish(backend().Measure({{values.floats(), 3}}, norm).front()), expected);
  }
}

TEST_P(MeasureTest, RescalingClampsAndThenScalesButKeepsANaN) {
  for (const std::size_t count : kEdgeCounts) {
    Array values = Array::Random(FloatType::kF32, count + 1, 1);
    values.Set(count, Limits::quiet_NaN());
    Array expected = values;
    reference::Rescale({expected.floats(), count + 1, {-1, 0.5}, 3});
    backend().Run(std::vector<RescaleSegment>{{values.floats(), count + 1, {-1, 0.5}, 3}});
    EXPECT_TRUE(std::equal(values.floats(), values.floats() + count, expected.floats()));
    EXPECT_TRUE(std::isnan(values.floats()[count]));
  }
}

TEST_P(MeasureTest, NeitherOverflowsNorUnderflows) {
  for (const float value : {Limits::max(), Limits::min(), Limits::denorm_min()}) {
    const double expected = 99.0 * value * value;
    EXPECT_NEAR(SumSquaresOf(Array::Of(std::vector(99, value))), expected,
                expected * kRelativeError);
  }
}

TEST_P(MeasureTest, OneNonFiniteValueShowsWhereverItIs) {
  for (const float bad : {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity()}) {
    for (std::size_t i = 0; i < 67; ++i) {
      Array values(FloatType::kF32, 67);
      values.Set(i, bad);
      for (const VectorNorm norm : {VectorNorm{2}, VectorNorm{HUGE_VAL}}) {
        EXPECT_FALSE(std::isfinite(backend().Measure({{values.floats(), 67}}, norm).front())) << i;
      }
    }
  }
}

}  // namespace
}  // namespace paramd::kernels
