#pragma once

#include <nanobind/nanobind.h>

namespace paramd::python {

// Defines PortableSnapshot.
void BindSnapshots(nanobind::module_& module);

}  // namespace paramd::python
