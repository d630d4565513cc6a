// A thread's few consecutive elements, loaded and stored as one vector in any FloatType.
//
// Kernels touch global memory only through CUDA's load and store functions, which is where the
// tests' emulation checks each address. This file uses the streaming ones, for data that is read
// once.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "kernels/float_type.h"

namespace paramd::kernels::cuda {

inline constexpr int kVectorWidth = 4;

template <int Width>
struct Floats {
  __device__ float& operator[](int lane) { return lanes[lane]; }
  __device__ float operator[](int lane) const { return lanes[lane]; }

  float lanes[Width];
};

// Whether `array` can be accessed at the full width.
__device__ inline bool IsAligned(const void* array, FloatType type = FloatType::kF32) {
  const std::uintptr_t vector_bytes = type == FloatType::kF32 ? sizeof(float4) : sizeof(ushort4);
  return (reinterpret_cast<std::uintptr_t>(array) & (vector_bytes - 1)) == 0;
}

__device__ inline float Widen(std::uint16_t bits, FloatType type) {
  return type == FloatType::kBF16 ? __bfloat162float(__ushort_as_bfloat16(bits))
                                  : __half2float(__ushort_as_half(bits));
}

__device__ inline std::uint16_t Narrow(float value, FloatType type) {
  return type == FloatType::kBF16 ? __bfloat16_as_ushort(__float2bfloat16_rn(value))
                                  : __half_as_ushort(__float2half_rn(value));
}

template <int Width>
__device__ Floats<Width> Load(const float* array, std::size_t index) {
  if constexpr (Width == 1) {
    return {{__ldcs(array + index)}};
  } else {
    const float4 values = __ldcs(reinterpret_cast<const float4*>(array + index));
    return {{values.x, values.y, values.z, values.w}};
  }
}

template <int Width>
__device__ void Store(Floats<Width> values, float* array, std::size_t index) {
  if constexpr (Width == 1) {
    __stcs(array + index, values[0]);
  } else {
    __stcs(reinterpret_cast<float4*>(array + index),
           float4{values[0], values[1], values[2], values[3]});
  }
}

template <int Width>
__device__ Floats<Width> Load(const void* array, FloatType type, std::size_t index) {
  if (type == FloatType::kF32) return Load<Width>(static_cast<const float*>(array), index);
  const std::uint16_t* first = static_cast<const std::uint16_t*>(array) + index;
  if constexpr (Width == 1) {
    return {{Widen(__ldcs(first), type)}};
  } else {
    const ushort4 bits = __ldcs(reinterpret_cast<const ushort4*>(first));
    return {{Widen(bits.x, type), Widen(bits.y, type), Widen(bits.z, type), Widen(bits.w, type)}};
  }
}

template <int Width>
__device__ void Store(Floats<Width> values, void* array, FloatType type, std::size_t index) {
  if (type == FloatType::kF32) return Store(values, static_cast<float*>(array), index);
  std::uint16_t* first = static_cast<std::uint16_t*>(array) + index;
  if constexpr (Width == 1) {
    __stcs(first, Narrow(values[0], type));
  } else {
    __stcs(reinterpret_cast<ushort4*>(first),
           ushort4{Narrow(values[0], type), Narrow(values[1], type), Narrow(values[2], type),
                   Narrow(values[3], type)});
  }
}

}  // namespace paramd::kernels::cuda
