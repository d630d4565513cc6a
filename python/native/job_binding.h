#pragma once

#include <nanobind/nanobind.h>

namespace paramd::python {

// Defines Job, and the types of its arguments.
void BindJob(nanobind::module_& module);

}  // namespace paramd::python
