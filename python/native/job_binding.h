#pragma once

#include <nanobind/nanobind.h>

namespace paramd::python {

// Defines Contents and Job.
void BindJob(nanobind::module_& module);

}  // namespace paramd::python
