// What the kernel tests share: a fixture that runs on every backend, and guarded arrays.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "kernels/optimizer.h"
#include "kernels/reference/floats.h"
#include "tests/cc/kernels/backend.h"

namespace paramd::kernels {

inline constexpr std::array kFloatTypes = {FloatType::kF32, FloatType::kBF16, FloatType::kF16};

// Empty, partial vectors of every width, and whole ones with and without a remainder.
inline constexpr std::array<std::size_t, 14> kEdgeCounts = {0,  1,  3,  4,  7,  8,   15,
                                                            16, 17, 31, 33, 64, 255, 1031};

// This exceeds one thread's or one grid's share, and is no multiple of a vector or a block.
inline constexpr std::size_t kThreadedCount = 700'001;

class OnEveryBackend : public testing::TestWithParam<std::string> {
 protected:
  Backend& backend() { return *backend_; }

 private:
  const std::unique_ptr<Backend> backend_ = NewBackend(GetParam());
};

#define INSTANTIATE_ON_EVERY_BACKEND(suite)                            \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(BackendNames()), \
                           [](const auto& test) { return test.param; })

// Zeros between guard bytes, starting `offset` elements after a multiple of 16 bytes.
class Array {
 public:
  Array(FloatType type, std::size_t count, std::size_t offset = 1)
      : type_(type),
        count_(count),
        start_(kGuardBytes + offset * SizeOf(type)),
        bytes_(start_, kGuard) {
    bytes_.resize(start_ + count * SizeOf(type));
    bytes_.resize(bytes_.size() + kGuardBytes, kGuard);
  }

  static Array Random(FloatType type, std::size_t count, unsigned seed, std::size_t offset = 1) {
    std::minstd_rand engine(seed + 1);
    std::uniform_real_distribution<float> distribution(-2, 2);
    Array array(type, count, offset);
    for (std::size_t i = 0; i < count; ++i) array.Set(i, distribution(engine));
    return array;
  }

  static Array Of(const std::vector<float>& values) {
    Array array(FloatType::kF32, values.size());
    for (std::size_t i = 0; i < values.size(); ++i) array.Set(i, values[i]);
    return array;
  }

  FloatType type() const { return type_; }
  std::size_t count() const { return count_; }
  std::size_t offset() const { return (start_ - kGuardBytes) / SizeOf(type_); }
  void* data() { return &bytes_[start_]; }
  const void* data() const { return &bytes_[start_]; }
  float* floats() { return static_cast<float*>(data()); }
  const float* floats() const { return static_cast<const float*>(data()); }

  float operator[](std::size_t i) const { return reference::Load(data(), type_, i); }
  void Set(std::size_t i, float value) { reference::Store(value, data(), type_, i); }

  bool GuardsIntact() const {
    for (std::size_t i = 1; i <= kGuardBytes; ++i) {
      if (bytes_[start_ - i] != kGuard || bytes_[bytes_.size() - i] != kGuard) return false;
    }
    return true;
  }

 private:
  static constexpr std::size_t kGuardBytes = 128;
  static constexpr std::uint8_t kGuard = 0xa5;

  FloatType type_;
  std::size_t count_;
  std::size_t start_;
  std::vector<std::uint8_t> bytes_;
};

// Checks that the bits are equal, treating all NaNs alike, and that nothing was written outside
// `actual`.
inline testing::AssertionResult Identical(const Array& actual, const Array& expected) {
  if (!actual.GuardsIntact()) return testing::AssertionFailure() << "a guard byte was overwritten";
  for (std::size_t i = 0; i < expected.count(); ++i) {
    const float got = actual[i];
    const float wanted = expected[i];
    if (std::isnan(got) && std::isnan(wanted)) continue;
    if (std::bit_cast<std::uint32_t>(got) != std::bit_cast<std::uint32_t>(wanted)) {
      return testing::AssertionFailure() << "element " << i << " of " << expected.count() << " is "
                                         << got << ", not " << wanted;
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace paramd::kernels
