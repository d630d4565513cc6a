#pragma once

#include <cstddef>
#include <cstdint>

namespace paramd::kernels {

enum class FloatType : std::uint8_t { kF32, kBF16, kF16 };

constexpr std::size_t SizeOf(FloatType type) { return type == FloatType::kF32 ? 4 : 2; }

}  // namespace paramd::kernels
