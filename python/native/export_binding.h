#pragma once

#include <nanobind/nanobind.h>

namespace paramd::python {

// Defines ExportFolder.
void BindExportFolder(nanobind::module_& module);

}  // namespace paramd::python
