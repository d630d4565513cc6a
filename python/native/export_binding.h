#pragma once

#include <nanobind/nanobind.h>

#include <map>
#include <string>

#include "core/job_files.h"

namespace paramd::python {

using FileBytes = std::map<std::string, nanobind::bytes>;

JobFiles FromPython(const FileBytes& files);
FileBytes ToPython(const JobFiles& files);

// Defines write_model_folder, which exports tensors that Python computes, and
// read_tokenizer_folder.
void BindExportFolder(nanobind::module_& module);

}  // namespace paramd::python
