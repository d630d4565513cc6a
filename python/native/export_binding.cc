#include "python/native/export_binding.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>

#include "client/export.h"
#include "client/export_folder.h"
#include "python/native/waiting.h"

namespace paramd::python {
namespace {

using nb::literals::operator""_a;  // NOLINT(misc-unused-using-decls): it misses literals.

// Can be closed, since a traceback may keep a Python object alive for long after a failure.
class Folder {
 public:
  explicit Folder(const std::filesystem::path& directory)
      : folder_(Blocking([&] { return client::ExportFolder::Open(directory); })) {}

  std::filesystem::path Stage(const std::string& name) { return Opened().Stage(name); }

  void Publish() {
    client::ExportFolder& folder = Opened();
    Blocking([&] { return folder.Publish().status(); });
  }

  void Close() { folder_.reset(); }

 private:
  client::ExportFolder& Opened() {
    if (!folder_) throw Error("the export's folder is closed");
    return *folder_;
  }

  std::unique_ptr<client::ExportFolder> folder_;
};

}  // namespace

void BindExportFolder(nb::module_& module) {
  module.attr("MAX_EXPORT_FILE_BYTES") = client::ExportOptions().max_file_bytes;
  nb::class_<Folder>(module, "ExportFolder")
      .def(nb::init<const std::filesystem::path&>(), "directory"_a)
      .def_static("weight_file_name", &client::WeightFileName, "index"_a, "count"_a)
      .def("stage", &Folder::Stage, "name"_a)
      .def("publish", &Folder::Publish)
      .def("close", &Folder::Close, nb::call_guard<nb::gil_scoped_release>())
      .attr("INDEX_NAME") = client::kWeightIndexName;
}

}  // namespace paramd::python
