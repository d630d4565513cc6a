// paramd._native. python/paramd/_native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "core/gpu.h"
#include "core/limits.h"
#include "core/machine.h"
#include "core/size_option.h"
#include "core/text.h"
#include "paramd/v1/session.pb.h"
#include "python/native/checkpoint_binding.h"
#include "python/native/cluster_binding.h"
#include "python/native/export_binding.h"
#include "python/native/job_binding.h"
#include "python/native/reader_binding.h"
#include "python/native/snapshot_binding.h"
#include "python/native/tensors.h"
#include "python/native/waiting.h"
#include "transport/grpc/channel.h"

namespace paramd::python {
namespace {

using nb::literals::operator""_a;  // NOLINT(misc-unused-using-decls): it misses literals.

void InitTensorSpec(v1::TensorSpec* self, const std::string& name,
                    const std::vector<std::string>& aliases,
                    const std::vector<std::string>& unexported_names,
                    const std::vector<std::int64_t>& shape, const std::string& dtype,
                    std::optional<std::uint32_t> group, bool updated_by_trainers, bool is_extra) {
  v1::TensorSpec spec;
  spec.set_name(name);
  spec.mutable_aliases()->Add(aliases.begin(), aliases.end());
  spec.mutable_unexported_names()->Add(unexported_names.begin(), unexported_names.end());
  spec.mutable_shape()->Add(shape.begin(), shape.end());
  spec.set_dtype(ParseDType(dtype));
  spec.set_trainable(group.has_value());
  spec.set_group(group.value_or(0));
  spec.set_updated_by_trainers(updated_by_trainers);
  spec.set_is_extra(is_extra);
  new (self) v1::TensorSpec(std::move(spec));
}

void InitJobSpec(v1::JobSpec* self, const std::vector<v1::TensorSpec>& tensors,
                 const std::optional<std::string>& optimizer, std::uint32_t group_count,
                 const std::map<std::string, std::string>& export_files, bool offload_weights,
                 bool offload_optimizer, bool has_grown) {
  v1::JobSpec spec;
  spec.mutable_tensors()->Add(tensors.begin(), tensors.end());
  v1::Optimizer kind = v1::NO_OPTIMIZER;
  if (optimizer && !v1::Optimizer_Parse(absl::AsciiStrToUpper(*optimizer), &kind)) {
    throw Error("there is no optimizer " + Quoted(*optimizer));
  }
  spec.set_optimizer(kind);
  spec.set_group_count(group_count);
  spec.mutable_export_files()->insert(export_files.begin(), export_files.end());
  spec.set_offload_weights(offload_weights);
  spec.set_offload_optimizer(offload_optimizer);
  spec.set_has_grown(has_grown);
  new (self) v1::JobSpec(std::move(spec));
}

void InitJobPolicy(v1::JobPolicy* self, std::optional<std::uint64_t> snapshot_every_steps,
                   std::optional<double> snapshot_every_seconds,
                   std::optional<std::uint32_t> keep_snapshots, std::optional<double> slot_timeout,
                   std::optional<std::string> script) {
  v1::JobPolicy& policy = *new (self) v1::JobPolicy();
  if (snapshot_every_steps) policy.set_snapshot_every_steps(*snapshot_every_steps);
  if (snapshot_every_seconds) policy.set_snapshot_every_seconds(*snapshot_every_seconds);
  if (keep_snapshots) policy.set_keep_snapshots(*keep_snapshots);
  if (slot_timeout) policy.set_slot_timeout_seconds(*slot_timeout);
  if (script) policy.set_script(*std::move(script));
}

void InitSlotFigures(v1::SlotFigures* self, std::uint64_t samples, std::uint64_t tokens,
                     std::optional<double> loss, std::uint64_t final_step, std::string output_dir) {
  v1::SlotFigures& figures = *new (self) v1::SlotFigures();
  figures.set_samples(samples);
  figures.set_tokens(tokens);
  if (loss) figures.set_loss(*loss);
  figures.set_final_step(final_step);
  figures.set_output_dir(std::move(output_dir));
}

std::optional<double> LossOf(const v1::StepOutcome& outcome) {
  return outcome.has_loss() ? std::optional(outcome.loss()) : std::nullopt;
}

std::string Represent(const v1::StepOutcome& outcome) {
  return absl::StrFormat("StepOutcome(step=%d, grad_norm=%g, skipped=%s, items=%d)", outcome.step(),
                         outcome.grad_norm(), outcome.skipped() ? "True" : "False",
                         outcome.items());
}

std::map<std::string, TorchTensor> BuffersOf(const v1::JobState& state) {
  std::map<std::string, TorchTensor> tensors;
  for (const v1::ModelBuffer& buffer : state.buffers()) {
    const auto bytes =
        std::make_shared<std::vector<char>>(buffer.data().begin(), buffer.data().end());
    tensors[buffer.name()] =
        ToTorch({View::OfHost(std::span(*bytes)), bytes}, buffer.dtype(), buffer.shape());
  }
  return tensors;
}

nb::bytes TrainerStateOf(const v1::JobState& state) {
  if (state.trainer_states().empty()) return nb::bytes("");
  return nb::bytes(state.trainer_states(0).data(), state.trainer_states(0).size());
}

void BindMessages(nb::module_& module) {
  nb::class_<v1::TensorSpec>(module, "TensorSpec")
      .def("__init__", &InitTensorSpec, "name"_a, "aliases"_a, "unexported_names"_a, "shape"_a,
           "dtype"_a, "group"_a.none(), "updated_by_trainers"_a = false, "is_extra"_a = false);

  nb::class_<v1::JobSpec>(module, "JobSpec")
      .def("__init__", &InitJobSpec, "tensors"_a, "optimizer"_a.none(), "group_count"_a,
           "export_files"_a, "offload_weights"_a, "offload_optimizer"_a, "has_grown"_a = false);

  nb::class_<v1::JobPolicy>(module, "JobPolicy")
      .def("__init__", &InitJobPolicy, "snapshot_every_steps"_a.none(),
           "snapshot_every_seconds"_a.none(), "keep_snapshots"_a.none(), "slot_timeout"_a.none(),
           "script"_a.none());

  nb::class_<v1::SlotFigures>(module, "SlotFigures")
      .def("__init__", &InitSlotFigures, "samples"_a, "tokens"_a, "loss"_a.none(), "final_step"_a,
           "output_dir"_a);

  using v1::Group;
  nb::class_<Group>(module, "Group")
      .def(nb::init<>())
      .def_prop_rw("lr", &Group::lr, &Group::set_lr)
      .def_prop_rw("weight_decay", &Group::weight_decay, &Group::set_weight_decay)
      .def_prop_rw("beta1", &Group::beta1, &Group::set_beta1)
      .def_prop_rw("beta2", &Group::beta2, &Group::set_beta2)
      .def_prop_rw("eps", &Group::eps, &Group::set_eps)
      .def_prop_rw("decoupled_decay", &Group::decoupled_decay, &Group::set_decoupled_decay)
      .def_prop_rw("momentum", &Group::momentum, &Group::set_momentum)
      .def_prop_rw("nesterov", &Group::nesterov, &Group::set_nesterov)
      .def_prop_rw("lr_decay", &Group::lr_decay, &Group::set_lr_decay);

  nb::class_<v1::StepOutcome>(module, "StepOutcome")
      .def_prop_ro("step", &v1::StepOutcome::step)
      .def_prop_ro("grad_norm", &v1::StepOutcome::grad_norm)
      .def_prop_ro("skipped", &v1::StepOutcome::skipped)
      .def_prop_ro("items", &v1::StepOutcome::items)
      .def_prop_ro("seconds", &v1::StepOutcome::seconds)
      .def_prop_ro("loss", &LossOf)
      .def("__repr__", &Represent);

  nb::class_<v1::JobState>(module, "JobState")
      .def_prop_ro("first_step", &v1::JobState::first_step)
      .def_prop_ro("is_new_fork", &v1::JobState::is_new_fork)
      .def_prop_ro("step", &v1::JobState::step)
      .def_prop_ro("tensor_steps",
                   [](const v1::JobState& state) {
                     return std::vector(state.tensor_steps().begin(), state.tensor_steps().end());
                   })
      .def_prop_ro("state_bytes",
                   [](const v1::JobState& state) {
                     std::vector sizes(state.state_bytes().begin(), state.state_bytes().end());
                     sizes.resize(state.tensor_steps_size());
                     return sizes;
                   })
      .def_prop_ro("blank_tensors", &v1::JobState::blank_tensors)
      .def_prop_ro("groups",
                   [](const v1::JobState& state) {
                     return std::vector(state.groups().begin(), state.groups().end());
                   })
      .def_prop_ro("trainer_state", &TrainerStateOf)
      .def_prop_ro("after_step",
                   [](const v1::JobState& state) {
                     return nb::bytes(state.after_step().data(), state.after_step().size());
                   })
      .def_prop_ro("buffers", &BuffersOf, nb::rv_policy::automatic);
}

std::uint64_t SizeOfText(const std::string& name, const std::string& text) {
  const absl::StatusOr<std::uint64_t> size = ParseSize(name, text);
  if (!size.ok()) throw nb::value_error(std::string(size.status().message()).c_str());
  return *size;
}

void BindModule(nb::module_& module) {
  nb::set_leak_warnings(false);  // A job that is still attached at exit is no fault.
  module.attr("__version__") = PARAMD_VERSION;
  module.attr("MAX_SHARDS") = kMaxShards;
  module.def("usable_cores", &UsableCores);
  module.def("usable_memory_bytes", &UsableMemoryBytes);
  module.def("is_gpu_exclusive", &IsGpuExclusive, "index"_a);
  module.def("parse_size", &SizeOfText, "name"_a, "text"_a);
  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  const nb::exception<StepAborted> aborted(module, "StepAborted", error);
  transport::AdoptGrpc();
  BindMessages(module);
  BindJob(module);
  BindReader(module);
  BindCluster(module);
  BindSnapshots(module);
  BindExportFolder(module);
  BindWeightFiles(module);
}

}  // namespace
}  // namespace paramd::python

// NOLINTNEXTLINE: the macro's expansion is nanobind's.
NB_MODULE(_native, module) { paramd::python::BindModule(module); }
