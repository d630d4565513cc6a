#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "kernels/optimizer.h"
#include "paramd/v1/job.pb.h"

namespace paramd {

// Bytes per element; 0 for a value that is no dtype.
std::size_t SizeOf(v1::DType dtype);

// The kernels' name for F32, BF16 and F16; nothing for the other dtypes.
std::optional<kernels::FloatType> FloatTypeOf(v1::DType dtype);

// Like FloatTypeOf, but `dtype` must be one of those three.
kernels::FloatType KernelType(v1::DType dtype);

// Returns torch's spelling, such as "float32" or "int64".
std::string DTypeName(v1::DType dtype);
std::optional<v1::DType> DTypeFromName(const std::string& name);

}  // namespace paramd
