#pragma once

#include <nanobind/nanobind.h>

namespace paramd::python {

// Calls on a cluster's jobs that need no model.
void BindCluster(nanobind::module_& module);

}  // namespace paramd::python
