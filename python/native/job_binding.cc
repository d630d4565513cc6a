#include "python/native/job_binding.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <ranges>

#include "client/download.h"
#include "client/export.h"
#include "client/export_source.h"
#include "core/dtype.h"
#include "core/status.h"
#include "python/native/attempt_binding.h"
#include "python/native/export_binding.h"
#include "python/native/tensors.h"
#include "python/native/torch_device.h"
#include "python/native/waiting.h"

namespace paramd::python {
namespace {

using client::Job;
using nb::literals::operator""_a;  // NOLINT(misc-unused-using-decls): it misses literals.

// Keeps the arrays as Python gave them, since their shapes can be checked only against a job.
struct Contents {
  std::vector<PartArray> tensors;
  NamedArrays buffers;
  std::vector<std::uint64_t> tensor_steps;
  bool fills_blanks = false;

  client::Contents For(const v1::JobSpec& spec) const {
    return {Borrow(spec, tensors), CopyBuffers(buffers), tensor_steps, fills_blanks};
  }
};

std::chrono::milliseconds Milliseconds(double seconds) {
  constexpr double kForeverSeconds = 1e9;
  return std::chrono::ceil<std::chrono::milliseconds>(
      std::chrono::duration<double>(std::min(kForeverSeconds, seconds)));
}

client::Patience MakePatience(std::optional<double> timeout_s,
                              std::optional<double> reconnect_timeout_s,
                              const nb::callable& notice) {
  client::Patience patience;
  if (timeout_s) patience.timeout = Milliseconds(*timeout_s);
  patience.connect_timeout = std::min(patience.connect_timeout, patience.timeout);
  patience.reconnect_timeout = reconnect_timeout_s
                                   ? Milliseconds(*reconnect_timeout_s)
                                   : std::min(patience.reconnect_timeout, patience.timeout);
  // An explicit reconnect timeout also covers the first connection, for a trainer that starts
  // during an upgrade.
  if (reconnect_timeout_s) {
    patience.connect_timeout = std::max(patience.connect_timeout, patience.reconnect_timeout);
  }
  patience.interrupt = CheckSignals;
  patience.notice = [held = KeepAlive(notice)](const std::string& message) {
    const nb::gil_scoped_acquire locked;
    if (PyErr_Occurred() != nullptr) return;
    try {
      (*held)(message);
    } catch (nb::python_error& error) {
      error.restore();  // The next CheckSignals ends the wait with it.
    }
  };
  return patience;
}

nb::dict ToDict(const v1::SnapshotInfo& info) {
  nb::dict fields;
  fields["name"] = info.name();
  fields["step"] = info.step();
  fields["bytes"] = info.bytes();
  return fields;
}

std::map<std::string, std::uint64_t> TrafficOf(const Job& job) {
  const client::Traffic traffic = job.traffic();
  return {{"gathered_bytes", traffic.gathered_bytes},   {"gather_calls", traffic.gather_calls},
          {"scattered_bytes", traffic.scattered_bytes}, {"cache_hits", traffic.cache_hits},
          {"cache_misses", traffic.cache_misses},       {"mapped_reads", traffic.mapped_reads}};
}

std::optional<std::tuple<double, double, double, double, double, std::string>> TimingOf(
    const Job& job) {
  const std::optional<client::Timing> timing = job.timing();
  if (!timing) return std::nullopt;
  const v1::StepTime& time = timing->latest;
  return std::tuple(time.computing(), time.waiting_for_weights(), time.sending_gradients(),
                    time.waiting_for_others(), time.updating(), timing->advice);
}

auto ModelTensors(const Job& job) {
  const v1::JobSpec& spec = job.spec();
  return std::views::take(spec.tensors(), ModelTensorCount(spec));
}

std::vector<std::string> DTypesOf(const Job& job) {
  std::vector<std::string> names;
  for (const v1::TensorSpec& spec : ModelTensors(job)) names.push_back(DTypeName(spec.dtype()));
  return names;
}

std::vector<std::pair<std::string, std::string>> RoutesOf(const Job& job) {
  std::vector<std::pair<std::string, std::string>> routes;
  for (const v1::Route& route : job.routes()) {
    routes.emplace_back(route.transport(), route.fallback_reason());
  }
  return routes;
}

// Uploads the lists of tensors that `batches()` yields, each before it asks for the next.
absl::StatusOr<client::Contents> UploadAll(const nb::callable& batches, const Contents& rest,
                                           const v1::JobSpec& spec,
                                           const client::Origin::Upload& upload) {
  const nb::gil_scoped_acquire locked;
  try {
    for (const nb::handle batch : batches()) {
      auto tensors = Borrow(spec, nb::cast<std::vector<PartArray>>(batch));
      absl::Status status;
      {
        const nb::gil_scoped_release unlocked;
        status = upload(std::exchange(tensors, {}));
      }
      ReleaseFinished();
      RETURN_IF_ERROR(status);
    }
    return rest.For(spec);
  } catch (nb::python_error& error) {
    error.restore();
    return PythonRaised();
  } catch (const std::exception& error) {
    return absl::InvalidArgumentError(error.what());
  }
}

std::unique_ptr<Job> Attach(std::string address, std::optional<std::string> credentials,
                            std::string name, const v1::JobSpec& spec, const TorchDevice& device,
                            const nb::callable& batches, const Contents& rest,
                            std::uint64_t first_step, std::uint32_t rank, std::uint32_t world_size,
                            bool resume, std::string transport,
                            std::optional<std::size_t> cache_bytes, std::optional<double> timeout_s,
                            std::optional<double> reconnect_timeout_s, const v1::JobPolicy& policy,
                            const nb::callable& notice, const FileBytes& files) {
  client::JobOptions options{.address = std::move(address),
                             .name = std::move(name),
                             .rank = rank,
                             .world_size = world_size,
                             .resume = resume,
                             .transport = std::move(transport),
                             .patience = MakePatience(timeout_s, reconnect_timeout_s, notice),
                             .policy = policy,
                             .credentials = std::move(credentials)};
  device.Configure(options);
  options.cache_bytes = cache_bytes;
  const auto read = [&](const client::Origin::Upload& upload) {
    return UploadAll(batches, rest, spec, upload);
  };
  std::uint64_t buffer_bytes = 0;
  for (const auto& [key, values] : rest.buffers) buffer_bytes += values.nbytes();
  const client::Origin origin{read, first_step, buffer_bytes, FromPython(files)};
  return Blocking([&] { return Job::AttachFrom(options, spec, origin); });
}

TorchTensor Fetch(Job& job, TensorId tensor, TorchDevice& device, StreamHandle stream) {
  Buffer weight = Blocking([&] { return job.Fetch(tensor, device.StreamOf(stream)); });
  const v1::TensorSpec& spec = TensorOf(job.spec(), tensor);
  return ToTorch(std::move(weight), spec.dtype(), spec.shape());
}

void Scatter(Job& job, TensorId tensor, const Array& gradient, TorchDevice& device,
             StreamHandle stream) {
  client::TensorData data = Borrow(job.spec(), tensor, v1::WEIGHT, gradient);
  Blocking([&] {
    return job.Scatter(tensor, data.dtype, std::move(data.memory), device.StreamOf(stream));
  });
}

void InitReport(client::SlotReport* self, std::vector<v1::Group> groups, double max_grad_norm,
                double loss_scale, std::uint64_t items, const nb::bytes& trainer_state,
                const NamedArrays& changed_buffers, std::map<std::string, std::string> data_orders,
                const std::vector<Edit>& edits, const v1::SlotFigures& figures) {
  new (self) client::SlotReport{.groups = std::move(groups),
                                .max_grad_norm = max_grad_norm,
                                .loss_scale = loss_scale,
                                .items = items,
                                .trainer_state = {trainer_state.c_str(), trainer_state.size()},
                                .changed_buffers = CopyBuffers(changed_buffers),
                                .data_orders = std::move(data_orders),
                                .edits = EditsOf(edits),
                                .figures = figures};
}

v1::StepOutcome FinishStep(Job& job, const client::SlotReport& report) {
  return Blocking([&] { return job.Step(report); });
}

void FinishSlot(Job& job, const client::SlotReport& report) {
  Blocking([&] { return job.FinishSlot(report); });
}

std::optional<std::pair<std::uint64_t, std::uint32_t>> NextSlot(Job& job, std::uint32_t per_step,
                                                                std::uint64_t until_step,
                                                                const std::string& seed) {
  const auto ticket = Blocking([&] { return job.NextSlot(per_step, until_step, seed); });
  if (!ticket) return std::nullopt;
  return std::pair(ticket->step, ticket->index);
}

void LeaveSlots(Job& job) {
  {
    const nb::gil_scoped_release unlocked;
    job.LeaveSlots();
  }
  if (PyErr_Occurred() != nullptr) throw nb::python_error();  // A signal has ended its wait.
}

bool Amend(Job& job, std::uint64_t step, const nb::bytes& after_step,
           const NamedArrays& changed_buffers) {
  const std::string state(after_step.c_str(), after_step.size());
  const std::vector<v1::ModelBuffer> buffers = CopyBuffers(changed_buffers);
  return Blocking([&] { return job.Amend(step, state, buffers); });
}

// Each tensor's name, and its group unless it is frozen.
std::vector<std::pair<std::string, std::optional<std::uint32_t>>> GroupsByName(const Job& job) {
  std::vector<std::pair<std::string, std::optional<std::uint32_t>>> tensors;
  for (const v1::TensorSpec& spec : ModelTensors(job)) {
    tensors.emplace_back(spec.name(),
                         spec.trainable() ? std::optional(spec.group()) : std::nullopt);
  }
  return tensors;
}

std::pair<std::uint64_t, std::optional<std::uint64_t>> PositionOf(const Job& job) {
  const bool follows = job.standing().role == client::Role::kFollower;
  return {job.revision(), follows ? std::optional(job.step()) : std::nullopt};
}

void BindStanding(nb::module_& module) {
  nb::enum_<client::Role>(module, "Role")
      .value("FOLLOWER", client::Role::kFollower)
      .value("RANK", client::Role::kRank)
      .value("ELASTIC", client::Role::kElastic);
  nb::enum_<client::Phase>(module, "Phase")
      .value("IDLE", client::Phase::kIdle)
      .value("FORWARD", client::Phase::kForward)
      .value("BACKWARD", client::Phase::kBackward)
      .value("FINISHING", client::Phase::kFinishing)
      .value("COMMITTED", client::Phase::kCommitted);
  nb::enum_<client::Lag>(module, "Lag")
      .value("NONE", client::Lag::kNone)
      .value("MISSED_STEPS", client::Lag::kMissedSteps)
      .value("RESTORED", client::Lag::kRestored)
      .value("OUTAGE", client::Lag::kOutage);
}

void WhileHeld(Job& job, const nb::callable& body) {
  Blocking([&] {
    return job.WhileHeld([&] {
      const nb::gil_scoped_acquire locked;
      try {
        body();
        return absl::OkStatus();
      } catch (nb::python_error& error) {
        error.restore();
        return PythonRaised();
      }
    });
  });
}

void Read(Job& job, const std::vector<PartArray>& parts) {
  std::vector<client::TensorData> into = Borrow(job.spec(), parts);
  Blocking([&] { return job.Read(std::exchange(into, {})); });
}

void Write(Job& job, const Contents& given) {
  client::Contents contents = given.For(job.spec());
  Blocking([&] { return job.Write(std::exchange(contents, {})); });
}

std::vector<std::string> Export(Job& job, const std::string& directory,
                                const std::optional<std::string>& dtype,
                                const std::vector<PartArray>& replacements, bool raw,
                                const std::optional<FileBytes>& tokenizer, bool needs_tokenizer) {
  client::ExportOptions options{
      .form = raw ? client::ExportForm::kRaw : client::ExportForm::kLoadableOrRaw,
      .replacements = Borrow(job.spec(), replacements),
      .needs_tokenizer = needs_tokenizer,
      .interrupt = CheckSignals};
  if (dtype) options.dtype = ParseDType(*dtype);
  if (tokenizer) options.tokenizer = FromPython(*tokenizer);
  return Blocking([&] { return client::Export(job, directory, options); }).notes;
}

FileBytes TokenizerFilesOf(Job& job) {
  return ToPython(Blocking([&] { return client::ReadTokenizer(job); }).files);
}

void Download(Job& job, const std::string& name, const std::filesystem::path& into,
              const std::optional<std::filesystem::path>& same_frozen) {
  Blocking([&] { return client::Download(job, name, into, same_frozen); });
}

nb::list ListSnapshots(Job& job) {
  const v1::SnapshotList listed = Blocking([&] { return job.ListSnapshots(); });
  nb::list snapshots;
  for (const v1::SnapshotInfo& info : listed.snapshots()) snapshots.append(ToDict(info));
  return snapshots;
}

std::vector<std::string> JobNames(const std::string& address) {
  const v1::ClusterStatus status = Blocking([&]() -> absl::StatusOr<v1::ClusterStatus> {
    ASSIGN_OR_RETURN(const client::Admin admin,
                     client::Admin::Connect(address, {.interrupt = CheckSignals}));
    return admin.GetStatus();
  });
  std::vector<std::string> names;
  for (const v1::JobStatus& job : status.jobs()) names.push_back(job.name());
  return names;
}

void Close(Job& job) {
  Blocking([&] {
    job.Close();
    return absl::OkStatus();
  });
}

}  // namespace

void BindJob(nb::module_& module) {
  module.def("job_names", &JobNames, "address"_a);
  BindStanding(module);

  nb::class_<Contents>(module, "Contents")
      .def(nb::init<std::vector<PartArray>, NamedArrays, std::vector<std::uint64_t>, bool>(),
           "tensors"_a, "buffers"_a, "tensor_steps"_a, "fills_blanks"_a = false);

  nb::class_<client::SlotReport>(module, "SlotReport")
      .def("__init__", &InitReport, "groups"_a, "max_grad_norm"_a, "loss_scale"_a, "items"_a,
           "trainer_state"_a, "changed_buffers"_a, "data_orders"_a, "edits"_a, "figures"_a);

  nb::class_<TorchDevice>(module, "Device")
      .def(nb::init<const std::string&, const nb::callable&>(), "name"_a, "allocate"_a);

  nb::class_<Job> bound(module, "Job");
  BindAttempt(module, bound);
  bound
      .def(nb::new_(&Attach), "address"_a, "credentials"_a.none(), "name"_a, "spec"_a, "device"_a,
           "batches"_a, "rest"_a, "first_step"_a, "rank"_a, "world_size"_a, "resume"_a,
           "transport"_a, "cache_bytes"_a.none(), "timeout"_a.none(), "reconnect_timeout"_a.none(),
           "policy"_a, "notice"_a, "files"_a = FileBytes())
      .def("fetch", &Fetch, "tensor"_a, "device"_a, "stream"_a.none())
      .def("scatter", &Scatter, "tensor"_a, "gradient"_a, "device"_a, "stream"_a.none())
      .def("discard", [](Job& job) { Blocking([&] { return job.Discard(); }); })
      .def("abandon", [](Job& job) { Blocking([&] { return job.Abandon(); }); })
      .def("finish_step", &FinishStep, "report"_a)
      .def("next_slot", &NextSlot, "per_step"_a, "until_step"_a, "seed"_a)
      .def("finish_slot", &FinishSlot, "report"_a)
      .def("leave_slots", &LeaveSlots)
      .def("amend", &Amend, "step"_a, "after_step"_a, "changed_buffers"_a)
      .def("begin_step", [](Job& job) { Blocking([&] { return job.BeginStep(); }); })
      .def("rejoin", [](Job& job) { Blocking([&] { return job.Rejoin(); }); })
      .def("raise_rollback", [](Job& job) { Check(job.TakeRollback()); })
      .def("mark_caught_up", &Job::MarkCaughtUp, "state"_a)
      .def("while_held", &WhileHeld, "body"_a)
      // `into` must not be converted, or the values would land in a temporary.
      .def("read", &Read, "into"_a.noconvert())
      .def("read_state", [](Job& job) { return Blocking([&] { return job.ReadState(); }); })
      .def("write", &Write, "contents"_a)
      .def(
          "snapshot",
          [](Job& job, const std::string& name, bool wait, bool weights_only) {
            return ToDict(Blocking([&] { return job.Snapshot(name, wait, weights_only); }));
          },
          "name"_a, "wait"_a, "weights_only"_a)
      .def(
          "restore",
          [](Job& job, const std::string& name, bool weights_only) {
            return ToDict(Blocking([&] { return job.Restore(name, weights_only); }));
          },
          "name"_a, "weights_only"_a)
      .def(
          "fork",
          [](Job& job, const std::string& name, const std::string& snapshot) {
            return ToDict(Blocking([&] { return job.Fork(name, snapshot); }));
          },
          "name"_a, "snapshot"_a)
      .def("list_snapshots", &ListSnapshots)
      .def(
          "delete_snapshot",
          [](Job& job, const std::string& name) {
            Blocking([&] { return job.DeleteSnapshot(name); });
          },
          "name"_a)
      .def("export", &Export, "directory"_a, "dtype"_a.none(), "replacements"_a, "raw"_a,
           "tokenizer"_a.none(), "needs_tokenizer"_a)
      .def("read_tokenizer", &TokenizerFilesOf)
      .def_prop_ro("created", &Job::created)
      .def("download", &Download, "name"_a, "into"_a, "same_frozen"_a.none())
      .def("close", &Close)
      .def_prop_ro("name", &Job::name)
      .def_prop_ro("cache_bytes", &Job::cache_bytes)
      .def_prop_ro("tensors", &GroupsByName)
      .def_prop_ro("group_count", [](const Job& job) { return job.spec().group_count(); })
      .def_prop_ro("frozen_revision", &Job::frozen_revision)
      .def_prop_ro("step", &Job::step)
      .def_prop_ro("last", &Job::last)
      .def_prop_ro("in_mid_step", &Job::in_mid_step)
      .def_prop_ro("revision", &Job::revision)
      .def_prop_ro("buffers_step", &Job::buffers_step)
      .def_prop_ro("position", &PositionOf)
      .def_prop_ro("role", [](const Job& job) { return job.standing().role; })
      .def_prop_ro("phase", [](const Job& job) { return job.standing().phase; })
      .def_prop_ro("lag", [](const Job& job) { return job.standing().lag; })
      .def_prop_ro("is_void", [](const Job& job) { return job.standing().is_void; })
      .def_prop_ro("rewrites", [](const Job& job) { return job.standing().rewrites; })
      .def_prop_ro("outages", [](const Job& job) { return job.outages().count; })
      .def_prop_ro("dtypes", &DTypesOf)
      .def_prop_ro("timing", &TimingOf)
      .def_prop_ro("routes", &RoutesOf)
      .def_prop_ro("traffic", &TrafficOf);
}

}  // namespace paramd::python
