#include "kernels/reference/floats.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

namespace paramd::kernels::reference {
namespace {

constexpr int kSignBit = 0x8000;

// A 16-bit format: sign, biased exponent, fraction.
struct Format {
  int fraction_bits;
  int least_exponent;  // The least exponent of a normal number, which denormals share.
  int infinity;        // The bits of +inf. Larger magnitudes are NaN.
};

Format FormatOf(FloatType type) {
  return type == FloatType::kBF16 ? Format{7, -126, 0x7f80} : Format{10, -14, 0x7c00};
}

float DecodeMagnitude(int bits, const Format& format) {
  if (bits > format.infinity) return std::numeric_limits<float>::quiet_NaN();
  if (bits == format.infinity) return std::numeric_limits<float>::infinity();
  const int binade = std::max((bits >> format.fraction_bits) - 1, 0);
  const int significand = bits - (binade << format.fraction_bits);
  return std::ldexp(static_cast<float>(significand),
                    format.least_exponent + binade - format.fraction_bits);
}

int EncodeMagnitude(double magnitude, const Format& format) {
  if (std::isnan(magnitude)) return format.infinity | (1 << (format.fraction_bits - 1));
  if (std::isinf(magnitude)) return format.infinity;
  const int exponent = std::max(std::ilogb(magnitude), format.least_exponent);
  const double significand = std::nearbyint(std::ldexp(magnitude, format.fraction_bits - exponent));
  const int binade = exponent - format.least_exponent;
  // A significand that was rounded up to the next power of two carries into the exponent.
  return std::min((binade << format.fraction_bits) + static_cast<int>(significand),
                  format.infinity);
}

}  // namespace

float Load(const void* array, FloatType type, std::size_t index) {
  if (type == FloatType::kF32) return static_cast<const float*>(array)[index];
  const int bits = static_cast<const std::uint16_t*>(array)[index];
  const float magnitude = DecodeMagnitude(bits & ~kSignBit, FormatOf(type));
  return (bits & kSignBit) != 0 ? -magnitude : magnitude;
}

void Store(float value, void* array, FloatType type, std::size_t index) {
  if (type == FloatType::kF32) {
    static_cast<float*>(array)[index] = value;
    return;
  }
  const int sign = std::signbit(value) ? kSignBit : 0;
  static_cast<std::uint16_t*>(array)[index] =
      static_cast<std::uint16_t>(sign | EncodeMagnitude(std::abs(value), FormatOf(type)));
}

}  // namespace paramd::kernels::reference
