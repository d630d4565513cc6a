#include "python/native/export_binding.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "client/export.h"
#include "client/export_folder.h"
#include "client/export_plan.h"
#include "client/export_source.h"
#include "core/status.h"
#include "core/text.h"
#include "python/native/tensors.h"
#include "python/native/waiting.h"

namespace paramd::python {
namespace {

using nb::literals::operator""_a;  // NOLINT(misc-unused-using-decls): it misses literals.

// A tensor's name, dtype and shape, and whether it is a parameter.
using Description = std::tuple<std::string, std::string, std::vector<std::int64_t>, bool>;

// The caller must not hold the GIL. It is taken only to get the values and to drop them.
absl::Status AppendFromPython(const nb::callable& read, const client::ExportedTensor& tensor,
                              FileWriter& file) {
  const nb::gil_scoped_acquire locked;
  Array values;
  try {
    const nb::object result = read(tensor.header.name);
    if (!nb::try_cast(result, values) || values.device_type() != nb::device::cpu::value) {
      return InvalidArgument(Quoted(tensor.header.name), " is not a tensor on the CPU");
    }
  } catch (nb::python_error& error) {
    error.restore();
    return PythonRaised();
  }
  if (values.nbytes() != tensor.bytes()) {
    return InvalidArgument(Quoted(tensor.header.name), " has ", values.nbytes(), " bytes, not ",
                           tensor.bytes());
  }
  const std::span bytes(static_cast<const std::byte*>(values.data()), values.nbytes());
  const nb::gil_scoped_release unlocked;
  return file.Append(bytes);
}

std::vector<std::string> WriteModelFolder(const std::filesystem::path& directory,
                                          const std::map<std::string, std::string>& texts,
                                          const std::vector<Description>& described,
                                          const nb::callable& read, std::uint64_t max_file_bytes,
                                          client::Job* job,
                                          const std::optional<FileBytes>& tokenizer,
                                          bool needs_tokenizer) {
  client::ExportOptions options{.needs_tokenizer = needs_tokenizer};
  if (tokenizer) options.tokenizer = FromPython(*tokenizer);
  const auto own = [&] {
    return job == nullptr ? client::Tokenizer() : client::ReadTokenizer(*job);
  };
  std::vector<client::ExportedTensor> tensors;
  tensors.reserve(described.size());
  for (const auto& [name, dtype, shape, is_parameter] : described) {
    tensors.push_back({.header = {name, ParseDType(dtype), shape}, .is_parameter = is_parameter});
  }
  const auto append = [&](std::span<std::size_t> positions, FileWriter& file) -> absl::Status {
    for (const std::size_t position : positions) {
      RETURN_IF_ERROR(AppendFromPython(read, tensors[position], file));
    }
    return absl::OkStatus();
  };
  return Blocking([&]() -> absl::StatusOr<std::vector<std::string>> {
    ASSIGN_OR_RETURN(const std::unique_ptr<client::ExportFolder> folder,
                     client::ExportFolder::Open(directory));
    ASSIGN_OR_RETURN(std::vector<std::string> notes,
                     client::StageTexts(texts, own, options, *folder));
    RETURN_IF_ERROR(folder->StageWeights(tensors, max_file_bytes, append));
    RETURN_IF_ERROR(folder->Publish().status());
    return notes;
  });
}

}  // namespace

JobFiles FromPython(const FileBytes& files) {
  JobFiles copied;
  for (const auto& [path, content] : files) copied[path].assign(content.c_str(), content.size());
  return copied;
}

FileBytes ToPython(const JobFiles& files) {
  FileBytes copied;
  for (const auto& [path, content] : files)
    copied.emplace(path, nb::bytes(content.data(), content.size()));
  return copied;
}

void BindExportFolder(nb::module_& module) {
  module.attr("EXPORT_HINTS") = client::kExportHintsName;
  module.def("write_model_folder", &WriteModelFolder, "directory"_a, "texts"_a, "tensors"_a,
             "read"_a, "max_file_bytes"_a = client::ExportOptions().max_file_bytes,
             "job"_a.none() = nb::none(), "tokenizer"_a.none() = nb::none(),
             "needs_tokenizer"_a = false);
  module.def(
      "read_tokenizer_folder",
      [](const std::filesystem::path& folder) {
        return ToPython(Blocking([&] { return client::ReadTokenizerFolder(folder); }));
      },
      "folder"_a);
}

}  // namespace paramd::python
