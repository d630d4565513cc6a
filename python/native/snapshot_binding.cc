#include "python/native/snapshot_binding.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "absl/strings/ascii.h"
#include "client/export_plan.h"
#include "core/dtype.h"
#include "core/snapshot/manifest.h"
#include "core/snapshot/portable.h"
#include "python/native/export_binding.h"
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
    if (IsFileTensor(tensor)) break;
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

// It verifies no checksum, since every trainer calls it. Only the job's creator uses the files, and
// it verifies the whole snapshot when it reads the first weight.
std::tuple<FileBytes, bool, std::string> TokenizerOf(const std::filesystem::path& folder) {
  const v1::Manifest manifest =
      Blocking([&] {
        return snapshot::ReadManifestFile(folder / snapshot::kPortableManifest);
      }).manifest;
  const v1::JobSpec& spec = manifest.spec();
  const auto read = [&](TensorId tensor, std::span<std::byte> into) {
    const snapshot::PieceMemory piece{
        TensorOf(spec, tensor).name(), v1::MASTER, v1::U8, 0, View::OfHost(into), /*frozen=*/true};
    return snapshot::LoadPieces(folder, manifest.job(), manifest.files(), std::span(&piece, 1));
  };
  const client::TokenizerHint hint = Blocking([&] { return client::TokenizerHintOf(spec); });
  return {ToPython(Blocking([&] { return ReadJobFiles(spec, read); })), hint.is_guess, hint.note};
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
      .def_static("read_tokenizer", &TokenizerOf, "folder"_a)
      // `into` must not be converted, or the values would land in a temporary.
      .def("read", &ReadPortable, "into"_a.noconvert());
}

}  // namespace paramd::python
