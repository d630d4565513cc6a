#include "python/native/snapshot_binding.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "absl/strings/ascii.h"
#include "core/dtype.h"
#include "core/snapshot/portable.h"
#include "python/native/tensors.h"
#include "python/native/waiting.h"

namespace paramd::python {
namespace {

using nb::literals::operator""_a;  // NOLINT(misc-unused-using-decls): it misses literals.
using snapshot::PortableReader;

PortableReader OpenPortable(const std::filesystem::path& folder) {
  return Blocking([&] { return PortableReader::Open(folder); });
}

bool IsPortable(const std::filesystem::path& folder) {
  return Blocking([&] { return snapshot::LooksPortable(folder); });
}

void CopyPortable(const std::filesystem::path& snapshot_dir, const std::string& job,
                  const std::string& name, const std::filesystem::path& into) {
  Blocking([&] { return snapshot::CopyPortable(snapshot_dir, job, name, into); });
}

std::optional<std::string> OptimizerOf(const PortableReader& reader) {
  const v1::Optimizer optimizer = reader.manifest().spec().optimizer();
  if (optimizer == v1::NO_OPTIMIZER) return std::nullopt;
  return absl::AsciiStrToLower(v1::Optimizer_Name(optimizer));
}

nb::list TensorsOf(const PortableReader& reader) {
  nb::list tensors;
  for (const v1::TensorSpec& tensor : reader.manifest().spec().tensors()) {
    std::vector<std::string> names = {tensor.name()};
    names.insert(names.end(), tensor.aliases().begin(), tensor.aliases().end());
    nb::dict fields;
    fields["names"] = names;
    fields["shape"] = std::vector(tensor.shape().begin(), tensor.shape().end());
    fields["dtype"] = std::string(DTypeName(tensor.dtype()));
    fields["trainable"] = tensor.trainable();
    fields["group"] = tensor.group();
    fields["updated_by_trainers"] = tensor.updated_by_trainers();
    tensors.append(fields);
  }
  return tensors;
}

void ReadPortable(PortableReader& reader, const PartArray& into) {
  const v1::JobSpec& spec = reader.manifest().spec();
  const client::TensorData data = Borrow(spec, {into}).front();
  if (data.dtype != *PartDType(spec, data.tensor, data.part)) {
    throw Error("a snapshot's tensor is read only in the dtype that it was saved in");
  }
  const Meter interrupt = [](std::uint64_t) { return CheckSignals(); };
  Blocking([&] { return reader.Read(data.tensor, data.part, data.memory.view, interrupt); });
}

}  // namespace

void BindSnapshots(nb::module_& module) {
  nb::class_<PortableReader>(module, "PortableSnapshot")
      .def(nb::new_(&OpenPortable), "folder"_a)
      .def_static("copy", &CopyPortable, "snapshot_dir"_a, "job"_a, "name"_a, "into"_a)
      .def_static("is_at", &IsPortable, "folder"_a)
      .def_prop_ro("optimizer", &OptimizerOf)
      .def_prop_ro("weights_only",
                   [](const PortableReader& self) { return self.manifest().info().weights_only(); })
      .def_prop_ro("has_grown",
                   [](const PortableReader& self) { return self.manifest().spec().has_grown(); })
      .def_prop_ro("tensors", &TensorsOf)
      .def_prop_ro(
          "state",
          [](const PortableReader& self) -> const v1::JobState& { return self.manifest().state(); })
      // `into` must not be converted, or the values would land in a temporary.
      .def("read", &ReadPortable, "into"_a.noconvert());
}

}  // namespace paramd::python
