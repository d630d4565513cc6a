// Opening a job without a model.
#pragma once

#include <nanobind/nanobind.h>

namespace paramd::python {

void BindReader(nanobind::module_& module);

}  // namespace paramd::python
