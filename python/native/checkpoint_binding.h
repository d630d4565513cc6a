#pragma once

#include <nanobind/nanobind.h>

namespace paramd::python {

// Finding the weight files of a model's folder.
void BindWeightFiles(nanobind::module_& module);

}  // namespace paramd::python
