#pragma once

#include <nanobind/nanobind.h>

namespace paramd::python {

// Defines write_model_folder, which exports tensors that Python computes.
void BindExportFolder(nanobind::module_& module);

}  // namespace paramd::python
