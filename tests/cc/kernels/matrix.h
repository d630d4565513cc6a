// Matrices for the training kernels' tests, and their comparison with the reference's.
#pragma once

#include <algorithm>
#include <cmath>
#include <ostream>

#include "kernels/reference/training.h"
#include "tests/cc/kernels/fixture.h"

namespace paramd::kernels {

// How a test's matrices lie in memory.
struct Layout {
  FloatType type;
  FloatType other_type;  // The type of some of the arrays, to test mixed types.
  std::size_t offset;    // The first element's distance from an aligned address.
  std::size_t gap;       // The distance between the end of a row and the next.
};

inline std::ostream& operator<<(std::ostream& out, const Layout& layout) {
  return out << "types " << static_cast<int>(layout.type) << " and "
             << static_cast<int>(layout.other_type) << ", offset " << layout.offset;
}

// Each type aligned, and each misaligned beside another.
inline constexpr std::array<Layout, 6> kLayouts = {{
    {FloatType::kF32, FloatType::kF32, 0, 0},
    {FloatType::kBF16, FloatType::kBF16, 0, 8},
    {FloatType::kF16, FloatType::kF16, 0, 0},
    {FloatType::kBF16, FloatType::kF32, 1, 3},
    {FloatType::kF16, FloatType::kF16, 3, 0},
    {FloatType::kF32, FloatType::kBF16, 2, 1},
}};

// A matrix of random values. Outputs and the gaps between rows are random too, so that missing and
// stray writes show.
class Matrix {
 public:
  Matrix(const Layout& layout, FloatType type, std::size_t rows, std::size_t width, unsigned seed)
      : stride_(width + layout.gap),
        array_(Array::Random(type, rows * stride_, seed, layout.offset)) {}

  Input in() const { return {array_.data(), array_.type(), stride_}; }
  Output out() { return {array_.data(), array_.type(), stride_}; }
  void Set(std::size_t row, std::size_t column, float value) {
    array_.Set(row * stride_ + column, value);
  }
  const Array& array() const { return array_; }

 private:
  std::size_t stride_;
  Array array_;
};

// The two sides round independently, so each of `roundings` may leave them one step of `coarsest`
// apart. The fp32 arithmetic may add 32 roundings of the largest value.
inline testing::AssertionResult Close(const Array& actual, const Array& expected,
                                      FloatType coarsest, int roundings = 1) {
  if (!actual.GuardsIntact()) return testing::AssertionFailure() << "a guard byte was overwritten";
  float largest = 0;
  for (std::size_t i = 0; i < expected.count(); ++i) {
    if (std::isfinite(expected[i])) largest = std::max(largest, std::abs(expected[i]));
  }
  const int digits = coarsest == FloatType::kF32 ? 23 : coarsest == FloatType::kF16 ? 10 : 7;
  for (std::size_t i = 0; i < expected.count(); ++i) {
    const float got = actual[i];
    const float wanted = expected[i];
    if (got == wanted || (std::isnan(got) && std::isnan(wanted))) continue;
    const float allowed = std::ldexp(roundings * std::abs(wanted), -digits) + 0x1p-19F * largest;
    if (!std::isfinite(wanted) || !(std::abs(got - wanted) <= allowed)) {
      return testing::AssertionFailure() << "element " << i << " of " << expected.count() << " is "
                                         << got << ", not " << wanted;
    }
  }
  return testing::AssertionSuccess();
}

inline testing::AssertionResult Close(const Matrix& actual, const Matrix& expected) {
  return Close(actual.array(), expected.array(), expected.array().type());
}

// For a result that is rounded to `inner` on the way.
inline testing::AssertionResult CloseTwiceRounded(const Matrix& actual, const Matrix& expected,
                                                  FloatType inner) {
  const FloatType outer = expected.array().type();
  const bool outer_is_coarser = inner == FloatType::kF32 || outer == FloatType::kBF16;
  return Close(actual.array(), expected.array(), outer_is_coarser ? outer : inner, 2);
}

}  // namespace paramd::kernels
