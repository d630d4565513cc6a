#include "python/native/checkpoint_binding.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/vector.h>

#include "core/checkpoint.h"
#include "python/native/waiting.h"

namespace paramd::python {

void BindWeightFiles(nb::module_& module) {
  module.def("is_pickled", &IsPickled);
  module.def("list_weight_files", [](const std::filesystem::path& path) {
    return Blocking([&] { return ListWeightFiles(path); });
  });
}

}  // namespace paramd::python
