#include "python/native/cluster_binding.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "client/discovery.h"
#include "client/job.h"
#include "core/status.h"
#include "python/native/waiting.h"

namespace paramd::python {
namespace {

using nb::literals::operator""_a;  // NOLINT(misc-unused-using-decls): it misses literals.

client::Patience Interruptible() {
  client::Patience patience;
  patience.interrupt = CheckSignals;
  return patience;
}

std::optional<v1::JobState> ReadJobState(const std::string& address, const std::string& job) {
  return Blocking([&]() -> absl::StatusOr<std::optional<v1::JobState>> {
    const auto opened = client::Job::Open(
        {.address = address, .name = job, .transport = "grpc", .patience = Interruptible()});
    if (absl::IsNotFound(opened.status())) return std::nullopt;
    RETURN_IF_ERROR(opened.status());
    return (*opened)->ReadState();
  });
}

std::vector<std::string> SnapshotNames(const std::string& address, const std::string& job,
                                       bool with_automatic) {
  return Blocking([&]() -> absl::StatusOr<std::vector<std::string>> {
    ASSIGN_OR_RETURN(const client::Admin admin, client::Admin::Connect(address, Interruptible()));
    const absl::StatusOr<v1::SnapshotList> listed = admin.ListSnapshots(job);
    std::vector<std::string> names;
    if (absl::IsNotFound(listed.status())) return names;
    RETURN_IF_ERROR(listed.status());
    for (const v1::SnapshotInfo& info : listed->snapshots()) {
      if (with_automatic || !info.automatic()) names.push_back(info.name());
    }
    return names;
  });
}

void DeleteJob(const std::string& address, const std::string& job) {
  Blocking([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const client::Admin admin, client::Admin::Connect(address, Interruptible()));
    return admin.DeleteJob(job);
  });
}

void RestoreSnapshot(const std::string& address, const std::string& job, const std::string& name) {
  Blocking([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const client::Admin admin, client::Admin::Connect(address, Interruptible()));
    return admin.RestoreSnapshot(job, name).status();
  });
}

// This avoids Blocking and Check, after which the process could no longer fork trainers.
client::Registration Register(const std::string& address, const std::filesystem::path& credentials,
                              const std::string& run) {
  absl::StatusOr<client::Registration> registration = client::Registration::Create(
      {.address = address, .credentials = credentials.string(), .run = run});
  if (!registration.ok()) throw Error(std::string(registration.status().message()));
  return *std::move(registration);
}

using JobPlace = std::tuple<std::string, std::optional<std::string>, std::string>;

JobPlace FindLocalJob(const std::string& name, const std::optional<std::string>& credentials) {
  return Blocking([&]() -> absl::StatusOr<JobPlace> {
    client::Observer observer("", credentials, Interruptible());
    ASSIGN_OR_RETURN(const client::FoundJob job, client::FindJob(observer.Look(), name));
    return JobPlace(job.cluster.address, job.cluster.credentials, job.name);
  });
}

}  // namespace

void BindCluster(nb::module_& module) {
  nb::class_<client::Registration>(module, "Registration")
      .def(nb::new_(&Register), "address"_a, "credentials"_a, "run"_a);
  module.def("find_local_job", &FindLocalJob, "name"_a, "credentials"_a.none());
  module.def("read_job_state", &ReadJobState, "address"_a, "job"_a);
  module.def("snapshot_names", &SnapshotNames, "address"_a, "job"_a, "with_automatic"_a = true);
  module.def("restore_snapshot", &RestoreSnapshot, "address"_a, "job"_a, "name"_a);
  module.def("delete_job", &DeleteJob, "address"_a, "job"_a);
}

}  // namespace paramd::python
