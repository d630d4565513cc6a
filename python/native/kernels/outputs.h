// Host memory for the kernels' results. Faulting in fresh pages would cost more than the kernels
// do.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/float_type.h"

namespace paramd::python {

// Returns an uninitialised tensor in huge pages, reusing recently freed memory of about its size.
nanobind::ndarray<nanobind::pytorch> NewOutput(kernels::FloatType type,
                                               const std::vector<std::size_t>& shape,
                                               const std::vector<std::int64_t>& strides);

// Gives the whole pages of a contiguous tensor back to the system. They then read as zeros.
void ReleasePages(const nanobind::ndarray<nanobind::c_contig, nanobind::device::cpu>& tensor);

}  // namespace paramd::python
