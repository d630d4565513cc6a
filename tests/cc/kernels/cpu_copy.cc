#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "kernels/cpu/copy.h"

namespace paramd::kernels::cpu {
namespace {

TEST(CopyPastCacheTest, CopiesExactlyAtEveryLengthAndAlignment) {
  std::array<std::byte, 200> from{};
  for (std::size_t i = 0; i < from.size(); ++i) from[i] = static_cast<std::byte>(i + 1);
  for (std::size_t offset = 0; offset <= 64; ++offset) {
    for (std::size_t size = 0; size < from.size(); ++size) {
      alignas(64) std::array<std::byte, 320> actual{};
      std::array<std::byte, 320> expected{};
      const auto source = std::span(from).subspan(1, size);
      CopyPastCache(&actual[offset], source);
      std::ranges::copy(source, &expected[offset]);
      ASSERT_EQ(actual, expected) << size << " bytes at " << offset;
    }
  }
}

}  // namespace
}  // namespace paramd::kernels::cpu
