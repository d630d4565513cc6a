// Element access by FloatType, written from the formats' definitions rather than with bit tricks.
#pragma once

#include <cstddef>

#include "kernels/float_type.h"

namespace paramd::kernels::reference {

float Load(const void* array, FloatType type, std::size_t index);

// Rounds to nearest even. NaN stays NaN, and overflow gives infinity.
void Store(float value, void* array, FloatType type, std::size_t index);

}  // namespace paramd::kernels::reference
