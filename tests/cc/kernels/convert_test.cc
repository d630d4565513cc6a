#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <vector>

#include "kernels/reference/optimizer.h"
#include "tests/cc/kernels/fixture.h"

namespace paramd::kernels {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

Array EveryValue(FloatType type) {
  Array values(type, 1 << 16);
  auto* bits = static_cast<std::uint16_t*>(values.data());
  std::iota(bits, bits + values.count(), 0);
  return values;
}

class ConvertTest : public OnEveryBackend {
 protected:
  // Also checks the result against the reference.
  Array Converted(const Array& from, FloatType type, std::size_t offset = 1) {
    Array actual(type, from.count(), offset);
    Array expected = actual;
    const ConvertSegment segment{from.data(), from.type(), actual.data(), type, from.count()};
    backend().Run({segment});
    reference::Convert({from.data(), from.type(), expected.data(), type, from.count()});
    EXPECT_TRUE(Identical(actual, expected));
    return actual;
  }

  std::uint16_t BitsOf(float value, FloatType type) {
    const Array converted = Converted(Array::Of(std::vector(17, value)), type);
    return *static_cast<const std::uint16_t*>(converted.data());
  }
};
INSTANTIATE_ON_EVERY_BACKEND(ConvertTest);

TEST_P(ConvertTest, MatchesTheReferenceAtEveryLengthAndAlignment) {
  for (const FloatType from : kFloatTypes) {
    for (const FloatType to : kFloatTypes) {
      for (const std::size_t count : kEdgeCounts) {
        for (const std::size_t offset : {0, 1, 3}) {
          Converted(Array::Random(from, count, 1, offset), to, 2 * offset);
        }
      }
    }
  }
}

TEST_P(ConvertTest, MatchesTheReferenceAcrossThreads) {
  const Array values = Array::Random(FloatType::kF32, kThreadedCount, 1);
  Converted(values, FloatType::kF32);
  Converted(values, FloatType::kBF16);
}

TEST_P(ConvertTest, EverySixteenBitValueSurvivesARoundTrip) {
  for (const FloatType type : {FloatType::kBF16, FloatType::kF16}) {
    const Array values = EveryValue(type);
    EXPECT_TRUE(Identical(Converted(Converted(values, FloatType::kF32), type), values));
  }
}

TEST_P(ConvertTest, ConvertsEveryValueBetweenTheSixteenBitTypes) {
  Converted(EveryValue(FloatType::kBF16), FloatType::kF16);
  Converted(EveryValue(FloatType::kF16), FloatType::kBF16);
}

TEST_P(ConvertTest, EveryTieGoesToEvenAndItsNeighboursToTheNearest) {
  for (const FloatType type : {FloatType::kBF16, FloatType::kF16}) {
    const Array values = EveryValue(type);
    std::vector<float> inputs;
    std::vector<float> expected;
    for (std::size_t i = 0; i + 1 < values.count(); ++i) {
      const float inner = values[i];
      const float outer = values[i + 1];
      if (!std::isfinite(inner) || !std::isfinite(outer)) continue;
      const float tie = std::midpoint(inner, outer);
      inputs.insert(inputs.end(), {std::nextafter(tie, inner), tie, std::nextafter(tie, outer)});
      expected.insert(expected.end(), {inner, i % 2 == 0 ? inner : outer, outer});
    }
    EXPECT_TRUE(Identical(Converted(Array::Of(inputs), type), Array::Of(expected)));
  }
}

TEST_P(ConvertTest, GivesTheFormatsKnownBits) {
  EXPECT_EQ(BitsOf(-1.5F, FloatType::kBF16), 0xbfc0);
  EXPECT_EQ(BitsOf(-1.5F, FloatType::kF16), 0xbe00);
  EXPECT_EQ(BitsOf(0x1p-133F, FloatType::kBF16), 0x0001);
  EXPECT_EQ(BitsOf(0x1p-24F, FloatType::kF16), 0x0001);
  EXPECT_EQ(BitsOf(-1e-30F, FloatType::kF16), 0x8000);
}

TEST_P(ConvertTest, OverflowGivesInfinity) {
  EXPECT_EQ(BitsOf(std::nextafter(65520.0F, 0.0F), FloatType::kF16), 0x7bff);
  EXPECT_EQ(BitsOf(65520.0F, FloatType::kF16), 0x7c00);
  EXPECT_EQ(BitsOf(-1e30F, FloatType::kF16), 0xfc00);
  EXPECT_EQ(BitsOf(-kInfinity, FloatType::kF16), 0xfc00);
  EXPECT_EQ(BitsOf(std::numeric_limits<float>::max(), FloatType::kBF16), 0x7f80);
}

TEST_P(ConvertTest, NanStaysNanWhateverItsPayload) {
  for (const std::uint32_t bits : {0x7f800001U, 0x7fc00000U, 0x7fffffffU, 0xffffffffU}) {
    const Array nans = Array::Of(std::vector(17, std::bit_cast<float>(bits)));
    for (const FloatType type : kFloatTypes) EXPECT_TRUE(std::isnan(Converted(nans, type)[0]));
  }
}

}  // namespace
}  // namespace paramd::kernels
