// Loops, loads and stores of fp32 vectors over arrays of any FloatType. Highway 1.0.3's own casts
// are not used, since they truncate to bf16, and on some targets lose NaN or infinity.
//
// Included once per SIMD target, hence the toggled guard.
#if defined(PARAMD_KERNELS_CPU_FLOATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PARAMD_KERNELS_CPU_FLOATS_INL_H
#undef PARAMD_KERNELS_CPU_FLOATS_INL_H
#else
#define PARAMD_KERNELS_CPU_FLOATS_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/float_type.h"

HWY_BEFORE_NAMESPACE();
namespace paramd::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// In the four casts, `d` describes float lanes, and a 16-bit value is the low half of an int32.

template <class D, class Bits>
HWY_INLINE hn::Vec<D> FromBF16(D d, Bits bits) {
  const hn::RebindToUnsigned<D> du;
  return hn::BitCast(d, hn::ShiftLeft<16>(hn::BitCast(du, bits)));
}

// Returns a float's bits with the high half rounded to nearest even. That takes adding just under
// half a unit, plus one if the high half is odd.
template <class DU>
HWY_INLINE hn::Vec<DU> RoundedAtBF16(DU du, hn::Vec<DU> bits) {
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(du, 1));
  return hn::Add(hn::Add(bits, hn::Set(du, 0x7fff)), odd);
}

template <class D>
HWY_INLINE auto ToBF16(D /*d*/, hn::Vec<D> value) {
  const hn::RebindToUnsigned<D> du;
  const auto bits = hn::BitCast(du, value);
  const auto quiet_nan = hn::Or(bits, hn::Set(du, 0x400000));
  const auto is_nan = hn::RebindMask(du, hn::IsNaN(value));
  return hn::BitCast(hn::RebindToSigned<D>(), hn::ShiftRight<16>(hn::IfThenElse(
                                                  is_nan, quiet_nan, RoundedAtBF16(du, bits))));
}

inline constexpr std::int32_t kF16Rebias = (127 - 15) << 23;

template <class D, class Bits>
HWY_INLINE hn::Vec<D> FromF16(D d, Bits bits) {
  const hn::RebindToSigned<D> di;
  const auto magnitude = hn::And(bits, hn::Set(di, 0x7fff));
  const auto normal = hn::Add(hn::ShiftLeft<13>(magnitude), hn::Set(di, kF16Rebias));
  const auto denormal = hn::BitCast(di, hn::Mul(hn::ConvertTo(d, magnitude), hn::Set(d, 0x1p-24F)));
  const auto non_finite = hn::Or(normal, hn::Set(di, 0x7f800000));
  auto result = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, 0x0400)), denormal, normal);
  result = hn::IfThenElse(hn::Gt(magnitude, hn::Set(di, 0x7bff)), non_finite, result);
  // fp16 and bf16 keep the sign in the same bit.
  return hn::CopySignToAbs(hn::BitCast(d, result), FromBF16(d, bits));
}

template <class D>
HWY_INLINE auto ToF16(D d, hn::Vec<D> value) {
  const hn::RebindToSigned<D> di;
  const auto bits = hn::BitCast(di, value);
  const auto magnitude = hn::And(bits, hn::Set(di, 0x7fffffff));
  const auto odd = hn::And(hn::ShiftRight<13>(magnitude), hn::Set(di, 1));
  const auto rounded = hn::Add(hn::Add(magnitude, hn::Set(di, 0xfff - kF16Rebias)), odd);
  const auto normal = hn::Min(hn::ShiftRight<13>(rounded), hn::Set(di, 0x7c00));
  // Floats next to 0.5 are 2^-24 apart, like fp16's denormals, so this sum does their rounding.
  const auto half = hn::Set(d, 0.5F);
  const auto denormal =
      hn::Sub(hn::BitCast(di, hn::Add(hn::BitCast(d, magnitude), half)), hn::BitCast(di, half));
  auto result = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, 0x38800000)), denormal, normal);
  result = hn::IfThenElse(hn::Gt(magnitude, hn::Set(di, 0x7f800000)), hn::Set(di, 0x7e00), result);
  return hn::Or(result, hn::And(hn::ShiftRight<16>(bits), hn::Set(di, 0x8000)));
}

template <FloatType kType>
using Element = std::conditional_t<kType == FloatType::kF32, float, std::uint16_t>;

template <FloatType kType, class D>
HWY_INLINE hn::Vec<D> LoadFloats(D d, const void* array, std::size_t index) {
  if constexpr (kType == FloatType::kF32) {
    return hn::LoadU(d, static_cast<const float*>(array) + index);
  } else {
    const hn::Rebind<std::uint16_t, D> d16;
    const auto bits = hn::PromoteTo(
        hn::RebindToSigned<D>(), hn::LoadU(d16, static_cast<const std::uint16_t*>(array) + index));
    return kType == FloatType::kBF16 ? FromBF16(d, bits) : FromF16(d, bits);
  }
}

// Converts `value` to a vector of the array's element type.
template <FloatType kType, class D>
HWY_INLINE auto Narrow(D d, hn::Vec<D> value) {
  if constexpr (kType == FloatType::kF32) {
    return value;
  } else {
    const auto bits = kType == FloatType::kBF16 ? ToBF16(d, value) : ToF16(d, value);
    return hn::DemoteTo(hn::Rebind<std::uint16_t, D>(), bits);
  }
}

template <FloatType kType, class D>
HWY_INLINE void StoreFloats(hn::Vec<D> value, D d, void* array, std::size_t index) {
  hn::StoreU(Narrow<kType>(d, value), hn::Rebind<Element<kType>, D>(),
             static_cast<Element<kType>*>(array) + index);
}

// Calls `body` with `type` as a compile-time constant.
template <class Body>
HWY_INLINE void WithType(FloatType type, const Body& body) {
  switch (type) {
    case FloatType::kF32:
      return body(std::integral_constant<FloatType, FloatType::kF32>());
    case FloatType::kBF16:
      return body(std::integral_constant<FloatType, FloatType::kBF16>());
    case FloatType::kF16:
      return body(std::integral_constant<FloatType, FloatType::kF16>());
  }
}

// Calls `body(d, index)` for whole vectors of [begin, end), then with one lane for the rest.
template <class Body>
HWY_INLINE void ForEachVector(std::size_t begin, std::size_t end, const Body& body) {
  const hn::ScalableTag<float> d;
  std::size_t i = begin;
  for (; i + hn::Lanes(d) <= end; i += hn::Lanes(d)) body(d, i);
  for (; i < end; ++i) body(hn::CappedTag<float, 1>(), i);
}

// array[i] = compute(d, i) over [begin, end), for an array that nobody reads soon. If `streamed`,
// the stores bypass the caches, which saves reading each line before it is overwritten. Other
// threads are then sure to see them only after hwy::FlushStream.
template <FloatType kType, class Compute>
HWY_INLINE void FillFloats(void* array, std::size_t begin, std::size_t end, bool streamed,
                           const Compute& compute) {
  constexpr std::size_t kLineBytes = 64;
  const auto store = [&](auto d, std::size_t i)
                         HWY_ATTR { StoreFloats<kType>(compute(d, i), d, array, i); };
  const hn::ScalableTag<float> d;
  const hn::Rebind<Element<kType>, decltype(d)> narrow;
  // Highway would store a full 16 bytes for a shorter vector, so such a vector is not streamed.
  if constexpr (hn::MaxLanes(narrow) * SizeOf(kType) >= 16) {
    if (streamed) {
      auto* elements = static_cast<Element<kType>*>(array);
      for (; begin < end && reinterpret_cast<std::uintptr_t>(elements + begin) % kLineBytes != 0;
           ++begin) {
        store(hn::CappedTag<float, 1>(), begin);
      }
      for (; begin + hn::Lanes(d) <= end; begin += hn::Lanes(d)) {
        hn::Stream(Narrow<kType>(d, compute(d, begin)), narrow, elements + begin);
      }
    }
  }
  ForEachVector(begin, end, store);
}

// Streaming fewer elements than this does not repay its flush.
inline constexpr std::size_t kLeastStreamed = 8192;

// Like FillFloats, but it streams a long range and flushes it.
template <FloatType kType, class Compute>
HWY_INLINE void StreamFloats(void* array, std::size_t begin, std::size_t end,
                             const Compute& compute) {
  const bool streamed = end - begin >= kLeastStreamed;
  FillFloats<kType>(array, begin, end, streamed, compute);
  if (streamed) hwy::FlushStream();
}

}  // namespace paramd::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
