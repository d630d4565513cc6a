// Converts between torch tensors, by DLPack, and the client library's memory. All of it needs the
// GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "client/job.h"

namespace paramd::python {

namespace nb = nanobind;

using Array = nb::ndarray<nb::ro, nb::c_contig>;
using TorchTensor = nb::ndarray<nb::pytorch>;
using NamedArrays = std::map<std::string, Array>;
using PartArray = std::tuple<TensorId, std::string, Array>;

v1::DType ParseDType(const std::string& name);

// Returns the array's memory. The result keeps the array alive.
Buffer Share(const Array& array);

// Like Share, but also checks the array's shape against the tensor's.
client::TensorData Borrow(const v1::JobSpec& spec, TensorId tensor, v1::Part part,
                          const Array& array);
std::vector<client::TensorData> Borrow(const v1::JobSpec& spec,
                                       const std::vector<PartArray>& parts);

std::vector<v1::ModelBuffer> CopyBuffers(const NamedArrays& arrays);

// Shares `memory`, and keeps it alive.
TorchTensor ToTorch(Buffer memory, v1::DType dtype, absl::Span<const std::int64_t> shape);

}  // namespace paramd::python
