// A pack is the few consecutive elements of a row that a thread takes at once. Fetching is separate
// from unpacking, so that a thread can have several loads in flight.
//
// The training kernels are compiled for each `Access` below, and WithAccess picks the fastest.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "kernels/cuda/floats.cuh"
#include "kernels/row_math.h"

namespace paramd::kernels::cuda {

template <typename Void>
__device__ float LoadOne(Rows<Void> row, std::size_t column) {
  if (row.type == FloatType::kF32) return __ldca(static_cast<const float*>(row.data) + column);
  return Widen(__ldca(static_cast<const std::uint16_t*>(row.data) + column), row.type);
}

__device__ inline void StoreOne(float value, Output row, std::size_t column) {
  if (row.type == FloatType::kF32) return __stwb(static_cast<float*>(row.data) + column, value);
  __stwb(static_cast<std::uint16_t*>(row.data) + column, Narrow(value, row.type));
}

__device__ inline float WidenLow(unsigned pair, FloatType type) {
  return type == FloatType::kBF16 ? __uint_as_float(pair << 16) : Widen(pair & 0xffff, type);
}

__device__ inline float WidenHigh(unsigned pair, FloatType type) {
  return type == FloatType::kBF16 ? __uint_as_float(pair & 0xffff0000) : Widen(pair >> 16, type);
}

__device__ inline unsigned NarrowPair(float low, float high, FloatType type) {
  if (type == FloatType::kBF16) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | static_cast<unsigned>(pair.y) << 16;
  }
  const __half2_raw pair = __floats2half2_rn(low, high);
  return pair.x | static_cast<unsigned>(pair.y) << 16;
}

// Rounds in pairs, since the GPU converts two floats for the price of one.
template <int Width>
__device__ Floats<Width> Rounded(Floats<Width> values, FloatType type) {
  if (type == FloatType::kF32) return values;
#pragma unroll
  for (int i = 0; i < Width; i += 2) {
    const unsigned pair = NarrowPair(values[i], values[i + 1], type);
    values[i] = WidenLow(pair, type);
    values[i + 1] = WidenHigh(pair, type);
  }
  return values;
}

// An Access for arrays of one 16-bit type, whose rows are whole packs aligned to 16 bytes.
template <FloatType kType>
struct Uniform {
  static constexpr int kWidth = 8;
  using Pack = Floats<kWidth>;

  __device__ static FloatType TypeOf(Input /*row*/) { return kType; }
  __device__ static int Count(std::size_t /*left*/) { return kWidth; }

  template <typename Void>
  __device__ static uint4 Fetch(Rows<Void> row, std::size_t column, int /*count*/) {
    return __ldca(static_cast<const uint4*>(Advance(row.data, kType, column)));
  }

  __device__ static Pack Unpack(uint4 raw, FloatType /*type*/) {
    return {{WidenLow(raw.x, kType), WidenHigh(raw.x, kType), WidenLow(raw.y, kType),
             WidenHigh(raw.y, kType), WidenLow(raw.z, kType), WidenHigh(raw.z, kType),
             WidenLow(raw.w, kType), WidenHigh(raw.w, kType)}};
  }

  __device__ static void Store(Pack pack, Output row, std::size_t column, int /*count*/) {
    __stwb(static_cast<uint4*>(Advance(row.data, kType, column)),
           uint4{NarrowPair(pack[0], pack[1], kType), NarrowPair(pack[2], pack[3], kType),
                 NarrowPair(pack[4], pack[5], kType), NarrowPair(pack[6], pack[7], kType)});
  }
};

// An Access for any arrays. A pack may hold fewer than kWidth elements, and the rest are then
// fetched as 0.
struct General {
  static constexpr int kWidth = kVectorWidth;
  using Pack = Floats<kWidth>;

  __device__ static FloatType TypeOf(Input row) { return row.type; }
  __device__ static int Count(std::size_t left) {
    return left < kWidth ? static_cast<int>(left) : kWidth;
  }

  template <typename Void>
  __device__ static uint4 Fetch(Rows<Void> row, std::size_t column, int count) {
    const void* const first = Advance(row.data, row.type, column);
    const bool is_vector = count == kWidth && IsAligned(first, row.type);
    if (row.type == FloatType::kF32) {
      return is_vector ? __ldca(static_cast<const uint4*>(first))
                       : FetchEach<unsigned>(first, count);
    }
    if (is_vector) {
      const uint2 pairs = __ldca(static_cast<const uint2*>(first));
      return {pairs.x, pairs.y, 0, 0};
    }
    // Unpack merges the 16-bit halves, since doing it here would wait for the loads.
    const uint4 each = FetchEach<std::uint16_t>(first, count);
    return {each.x, each.z, each.y, each.w};
  }

  __device__ static Pack Unpack(uint4 raw, FloatType type) {
    if (type == FloatType::kF32) {
      return {{__uint_as_float(raw.x), __uint_as_float(raw.y), __uint_as_float(raw.z),
               __uint_as_float(raw.w)}};
    }
    const unsigned low = raw.x | raw.z << 16;
    const unsigned high = raw.y | raw.w << 16;
    return {
        {WidenLow(low, type), WidenHigh(low, type), WidenLow(high, type), WidenHigh(high, type)}};
  }

  __device__ static void Store(Pack pack, Output row, std::size_t column, int count) {
    void* const first = Advance(row.data, row.type, column);
    if (count < kWidth || !IsAligned(first, row.type)) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (i < count) StoreOne(pack[i], {first, row.type}, i);
      }
    } else if (row.type == FloatType::kF32) {
      __stwb(static_cast<float4*>(first), float4{pack[0], pack[1], pack[2], pack[3]});
    } else {
      __stwb(static_cast<uint2*>(first),
             uint2{NarrowPair(pack[0], pack[1], row.type), NarrowPair(pack[2], pack[3], row.type)});
    }
  }

 private:
  template <typename Bits>
  __device__ static uint4 FetchEach(const void* first, int count) {
    const auto at = [&](int i) -> unsigned {
      return i < count ? __ldca(static_cast<const Bits*>(first) + i) : 0;
    };
    return {at(0), at(1), at(2), at(3)};
  }
};

template <typename Access, typename Void>
__device__ typename Access::Pack LoadPack(Rows<Void> row, std::size_t column, int count) {
  return Access::Unpack(Access::Fetch(row, column, count), row.type);
}

// Prefetches a pack into the L2 cache, which needs no register.
template <typename Access>
__device__ void Prefetch(Input row, std::size_t column) {
  [[maybe_unused]] const void* const address = Advance(row.data, Access::TypeOf(row), column);
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
#endif
}

// The facts that decide whether Uniform can access an array. A null array suits every Access.
struct ArrayLayout {
  template <typename Void>
  ArrayLayout(Rows<Void> rows)  // NOLINT(google-explicit-constructor)
      : data(rows.data), type(rows.type), strides(rows.stride) {}

  template <typename Void>
  ArrayLayout(Heads<Void> heads)  // NOLINT(google-explicit-constructor)
      : data(heads.data),
        type(heads.type),
        strides(heads.batch_stride | heads.head_stride | heads.token_stride) {}

  const void* data;
  FloatType type;
  std::size_t strides;  // The bitwise OR of all strides, since only their low bits matter.
};

// Returns `launch(access)` for the fastest Access that suits the arrays. `widths` is the bitwise OR
// of the widths that the kernel uses.
template <typename Launcher>
cudaError_t WithAccess(std::size_t widths, std::initializer_list<ArrayLayout> arrays,
                       const Launcher& launch) {
  const auto all_are = [&](FloatType type) {
    for (const ArrayLayout& array : arrays) {
      const bool whole_packs = (widths | array.strides) % 8 == 0 &&
                               reinterpret_cast<std::uintptr_t>(array.data) % sizeof(uint4) == 0;
      if (array.data != nullptr && (array.type != type || !whole_packs)) return false;
    }
    return true;
  };
  if (all_are(FloatType::kBF16)) return launch(Uniform<FloatType::kBF16>());
  if (all_are(FloatType::kF16)) return launch(Uniform<FloatType::kF16>());
  return launch(General());
}

}  // namespace paramd::kernels::cuda
