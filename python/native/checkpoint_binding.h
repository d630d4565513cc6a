#pragma once

#include <nanobind/nanobind.h>

namespace paramd::python {

// Defines list_weight_files and is_pickled.
void BindWeightFiles(nanobind::module_& module);

}  // namespace paramd::python
