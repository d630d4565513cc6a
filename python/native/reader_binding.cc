#include "python/native/reader_binding.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "client/job.h"
#include "core/job_files.h"
#include "python/native/waiting.h"

namespace paramd::python {
namespace {

using nb::literals::operator""_a;  // NOLINT(misc-unused-using-decls): it misses literals.

std::unique_ptr<client::Job> OpenReader(std::string address, std::optional<std::string> credentials,
                                        std::string name, double timeout_s) {
  client::Patience patience{.interrupt = CheckSignals};
  patience.timeout =
      std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(timeout_s));
  patience.connect_timeout = std::min(patience.connect_timeout, patience.timeout);
  patience.reconnect_timeout = std::min(patience.reconnect_timeout, patience.timeout);
  const client::JobOptions options{.address = std::move(address),
                                   .name = std::move(name),
                                   .cache_bytes = 0,
                                   .patience = std::move(patience),
                                   .credentials = std::move(credentials)};
  return Blocking([&] { return client::Job::Open(options); });
}

nb::list DescribeTensors(const client::Job& job) {
  nb::list tensors;
  for (const v1::TensorSpec& spec : job.spec().tensors()) {
    if (IsFileTensor(spec)) break;
    std::vector<std::string> names = {spec.name()};
    names.insert(names.end(), spec.aliases().begin(), spec.aliases().end());
    nb::dict fields;
    fields["names"] = names;
    fields["unexported_names"] =
        std::vector(spec.unexported_names().begin(), spec.unexported_names().end());
    fields["shape"] = std::vector(spec.shape().begin(), spec.shape().end());
    fields["is_extra"] = spec.is_extra();
    tensors.append(fields);
  }
  return tensors;
}

}  // namespace

void BindReader(nb::module_& module) {
  module.def("open_reader", &OpenReader, "address"_a, "credentials"_a.none(), "name"_a,
             "timeout"_a);
  module.def("describe_tensors", &DescribeTensors, "job"_a);
  module.def(
      "cluster_of",
      [](const client::Job& job) {
        return std::pair(job.options().address, job.options().credentials);
      },
      "job"_a);
}

}  // namespace paramd::python
