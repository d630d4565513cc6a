#include "core/dtype.h"

#include <algorithm>
#include <array>

#include "core/status.h"

namespace paramd {
namespace {

struct Traits {
  v1::DType dtype;
  std::size_t size;
  const char* name;
};

constexpr std::array<Traits, 10> kTraits = {{
    {v1::F32, 4, "float32"},
    {v1::BF16, 2, "bfloat16"},
    {v1::F16, 2, "float16"},
    {v1::F64, 8, "float64"},
    {v1::I64, 8, "int64"},
    {v1::I32, 4, "int32"},
    {v1::I16, 2, "int16"},
    {v1::I8, 1, "int8"},
    {v1::U8, 1, "uint8"},
    {v1::BOOL, 1, "bool"},
}};

Traits TraitsOf(v1::DType dtype) {
  const auto* found = std::ranges::find(kTraits, dtype, &Traits::dtype);
  return found == kTraits.end() ? Traits{dtype, 0, "an unknown dtype"} : *found;
}

}  // namespace

std::size_t SizeOf(v1::DType dtype) { return TraitsOf(dtype).size; }

std::optional<kernels::FloatType> FloatTypeOf(v1::DType dtype) {
  if (dtype != v1::F32 && dtype != v1::BF16 && dtype != v1::F16) return std::nullopt;
  return KernelType(dtype);
}

kernels::FloatType KernelType(v1::DType dtype) {
  if (dtype == v1::BF16) return kernels::FloatType::kBF16;
  if (dtype == v1::F16) return kernels::FloatType::kF16;
  PARAMD_CHECK(dtype == v1::F32);
  return kernels::FloatType::kF32;
}

std::string DTypeName(v1::DType dtype) { return TraitsOf(dtype).name; }

std::optional<v1::DType> DTypeFromName(const std::string& name) {
  for (const Traits& traits : kTraits) {
    if (name == traits.name) return traits.dtype;
  }
  return std::nullopt;
}

}  // namespace paramd
