// Vectors of a row of any type and width. The type is a branch, not a template parameter: it is
// always predicted, and any mix of types then costs one copy of a kernel.
//
// Included once per SIMD target, hence the toggled guard.
#if defined(PARAMD_KERNELS_CPU_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PARAMD_KERNELS_CPU_ROWS_INL_H
#undef PARAMD_KERNELS_CPU_ROWS_INL_H
#else
#define PARAMD_KERNELS_CPU_ROWS_INL_H
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstring>

#include "kernels/cpu/floats-inl.h"
#include "kernels/row_math.h"

HWY_BEFORE_NAMESPACE();
namespace paramd::kernels::cpu::HWY_NAMESPACE {

// Capped, so that the lanes are a constant on every target.
using Tag = hn::CappedTag<float, 16>;
using Vector = hn::Vec<Tag>;
inline constexpr std::size_t kLanes = hn::MaxLanes(Tag());

HWY_INLINE Vector Splat(float value) { return hn::Set(Tag(), value); }
HWY_INLINE float Sum(Vector lanes) { return hn::GetLane(hn::SumOfLanes(Tag(), lanes)); }

HWY_INLINE Vector LoadWhole(const void* array, FloatType type, std::size_t index) {
  if (type == FloatType::kF32) return LoadFloats<FloatType::kF32>(Tag(), array, index);
  if (type == FloatType::kBF16) return LoadFloats<FloatType::kBF16>(Tag(), array, index);
  return LoadFloats<FloatType::kF16>(Tag(), array, index);
}

HWY_INLINE void StoreWhole(Vector value, void* array, FloatType type, std::size_t index) {
  if (type == FloatType::kF32) return StoreFloats<FloatType::kF32>(value, Tag(), array, index);
  if (type == FloatType::kBF16) return StoreFloats<FloatType::kBF16>(value, Tag(), array, index);
  StoreFloats<FloatType::kF16>(value, Tag(), array, index);
}

HWY_INLINE Vector Rounded(Vector value, FloatType type) {
  if (type == FloatType::kF32) return value;
  if (type == FloatType::kBF16) return FromBF16(Tag(), ToBF16(Tag(), value));
  return FromF16(Tag(), ToF16(Tag(), value));
}

HWY_NOINLINE inline Vector LoadPart(const void* array, FloatType type, std::size_t count) {
  float padded[kLanes] = {};
  std::memcpy(padded, array, count * SizeOf(type));
  return LoadWhole(padded, type, 0);
}

HWY_NOINLINE inline void StorePart(Vector value, void* array, FloatType type, std::size_t count) {
  float padded[kLanes];
  StoreWhole(value, padded, type, 0);
  std::memcpy(array, padded, count * SizeOf(type));
}

// A vector's place in a row. The last one of a row may be partial.
template <bool kWhole>
struct Place {
  // Lanes past the row's end are 0.
  template <typename Void>
  HWY_INLINE Vector Load(Rows<Void> row) const {
    if constexpr (kWhole) return LoadWhole(row.data, row.type, column);
    return LoadPart(Advance(row.data, row.type, column), row.type, count);
  }

  HWY_INLINE void Store(Vector value, Output row) const {
    if constexpr (kWhole) return StoreWhole(value, row.data, row.type, column);
    StorePart(value, Advance(row.data, row.type, column), row.type, count);
  }

  // `value`, with `padding` in the lanes past the row's end.
  HWY_INLINE Vector Padded(Vector value, float padding = 0) const {
    if constexpr (kWhole) return value;
    return hn::IfThenElse(hn::FirstN(Tag(), count), value, Splat(padding));
  }

  std::size_t column;
  std::size_t count;
};

// Calls `body(place)` for the columns [begin, end).
template <class Body>
HWY_INLINE void ForEachPlace(std::size_t begin, std::size_t end, const Body& body) {
  for (; begin + kLanes <= end; begin += kLanes) body(Place<true>{begin, kLanes});
  if (begin < end) body(Place<false>{begin, end - begin});
}

}  // namespace paramd::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
