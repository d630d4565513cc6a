// Vector access to a row of any type and width. A kernel is a template over `Types`, which says
// what its arrays hold. If they all have one type, that is a constant. Otherwise each access
// branches.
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

// The tag is capped so that the number of lanes is a compile-time constant on every target.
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

// Rounds `value` to `type`. It must have been computed from elements of that type, so that a bf16
// NaN has no low bits that could carry into the exponent.
HWY_INLINE Vector Rounded(Vector value, FloatType type) {
  if (type == FloatType::kF32) return value;
  if (type == FloatType::kF16) return FromF16(Tag(), ToF16(Tag(), value));
  const hn::RebindToUnsigned<Tag> du;
  const auto bits = RoundedAtBF16(du, hn::BitCast(du, value));
  return hn::BitCast(Tag(), hn::And(bits, hn::Set(du, 0xffff0000)));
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

template <FloatType kType>
struct AllOf {
  static constexpr FloatType Of(FloatType /*array*/) { return kType; }
};

struct AnyTypes {
  static constexpr FloatType Of(FloatType array) { return array; }
};

// Calls `body(types)`. Only fp32 and bf16 on wide vectors are worth a specialised copy of a kernel.
template <class Body, class... Arrays>
HWY_INLINE void WithTypes(const Body& body, const Arrays&... arrays) {
  if constexpr (kLanes >= 8) {
    const auto all_are = [&](FloatType type) {
      return ((arrays.data == nullptr || arrays.type == type) && ...);
    };
    if (all_are(FloatType::kF32)) return body(AllOf<FloatType::kF32>());
    if (all_are(FloatType::kBF16)) return body(AllOf<FloatType::kBF16>());
  }
  body(AnyTypes());
}

// A vector's place in a row. The last one of a row may be partial.
template <class Types, bool kWhole>
struct Place {
  // Lanes past the row's end are 0.
  template <typename Void>
  HWY_INLINE Vector Load(Rows<Void> row) const {
    if constexpr (kWhole) return LoadWhole(row.data, Types::Of(row.type), column);
    return LoadPart(Advance(row.data, row.type, column), row.type, count);
  }

  HWY_INLINE void Store(Vector value, Output row) const {
    if constexpr (kWhole) return StoreWhole(value, row.data, Types::Of(row.type), column);
    StorePart(value, Advance(row.data, row.type, column), row.type, count);
  }

  // Prefetches this place in `row`, which keeps memory busy during a second pass over cached data.
  // `row` may lie past the array's end.
  HWY_INLINE void Prefetch(Input row) const {
    hwy::Prefetch(static_cast<const char*>(Advance(row.data, Types::Of(row.type), column)));
  }

  // Returns the same place in an array that is always fp32.
  HWY_INLINE Place<AllOf<FloatType::kF32>, kWhole> InFloats() const { return {column, count}; }

  // Returns `value`, with `padding` in the lanes past the row's end.
  HWY_INLINE Vector Padded(Vector value, float padding = 0) const {
    if constexpr (kWhole) return value;
    return hn::IfThenElse(hn::FirstN(Tag(), count), value, Splat(padding));
  }

  std::size_t column;
  std::size_t count;
};

// Calls `body(place)` for the columns [begin, end).
template <class Types, class Body>
HWY_INLINE void ForEachPlace(std::size_t begin, std::size_t end, const Body& body) {
  for (; begin + kLanes <= end; begin += kLanes) body(Place<Types, true>{begin, kLanes});
  if (begin < end) body(Place<Types, false>{begin, end - begin});
}

// Like RowOf, but uses the type that `Types` fixes.
template <class Types, typename Void>
HWY_INLINE Rows<Void> Row(Rows<Void> rows, std::size_t row, std::size_t column = 0) {
  return RowOf(Rows<Void>{rows.data, Types::Of(rows.type), rows.stride}, row, column);
}

}  // namespace paramd::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
