// paramd._kernels: the training kernels, on tensors that Python has allocated.
#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <tuple>

#include "python/native/kernels/arguments.h"
#include "python/native/kernels/launcher.h"
#include "python/native/kernels/outputs.h"

namespace paramd::python {
namespace {

using kernels::FloatType;
using kernels::Glu;
using kernels::kStatisticsPerRow;
using kernels::Norm;

void Run(const Launcher& launcher, const Launcher::Pass& pass) {
  const nb::gil_scoped_release unlocked;
  launcher.Run(pass);
}

void NormForward(const Launcher& launcher, Norm::Form form, float eps, const Array& x,
                 const Array& weight, const Array& bias, const Array& y, const Array& statistics) {
  const Arguments as(launcher, x);
  Run(launcher, kernels::NormForward{{form, as.rows(), as.width(), as.In(x), as.VectorIn(weight)},
                                     eps,
                                     as.VectorIn(bias),
                                     as.Out(y),
                                     as.Flat<float>(statistics, as.rows() * kStatisticsPerRow)});
}

void NormBackward(const Launcher& launcher, Norm::Form form, const Array& x, const Array& weight,
                  const Array& statistics, const Array& dy, const Array& dx, const Array& dweight,
                  const Array& dbias, const Array& workspace) {
  const Arguments as(launcher, x);
  const int wanted = (dweight.is_valid() ? 1 : 0) + (dbias.is_valid() ? 1 : 0);
  Run(launcher,
      kernels::NormBackward{
          {form, as.rows(), as.width(), as.In(x), as.VectorIn(weight)},
          as.Flat<float>(statistics, as.rows() * kStatisticsPerRow),
          as.In(dy),
          as.Out(dx),
          as.VectorOut(dweight),
          as.VectorOut(dbias),
          as.Flat<float>(workspace, wanted * launcher.NormWorkspace(as.rows(), as.width()))});
}

void GluForward(const Launcher& launcher, Glu::Activation activation, const Array& gate,
                const Array& up, const Array& y) {
  const Arguments as(launcher, gate);
  Run(launcher,
      kernels::GluForward{{activation, as.rows(), as.width(), as.In(gate), as.In(up)}, as.Out(y)});
}

void GluBackward(const Launcher& launcher, Glu::Activation activation, const Array& gate,
                 const Array& up, const Array& dy, const Array& dgate, const Array& dup) {
  const Arguments as(launcher, gate);
  Run(launcher, kernels::GluBackward{{activation, as.rows(), as.width(), as.In(gate), as.In(up)},
                                     as.In(dy),
                                     as.Out(dgate),
                                     as.Out(dup)});
}

void Rope(const Launcher& launcher, bool backward, const Array& cos, const Array& sin,
          const Array& q, const Array& k, const Array& q_out, const Array& k_out) {
  const Arguments as(launcher, q);
  Require(q.ndim() == 4 && k.ndim() == 4 && cos.ndim() == 4, "a tensor has no heads");
  const std::size_t batch = q.shape(0);
  const std::size_t tokens = q.shape(2);
  const std::size_t rotated = cos.shape(3);
  Require(rotated % 2 == 0 && rotated <= as.width(), "the tables have the wrong width");
  const auto table = [&](const Array& array) {
    return as.HeadsOf<const void>(array, {batch, 1, tokens, rotated});
  };
  const auto operand = [&](const Array& from, const Array& to) {
    const std::array shape = {batch, from.shape(1), tokens, as.width()};
    return kernels::Rope::Operand{shape[1], as.HeadsOf<const void>(from, shape),
                                  as.HeadsOf<void>(to, shape)};
  };
  Run(launcher, kernels::Rope{backward, batch, tokens, as.width(), rotated, table(cos), table(sin),
                              operand(q, q_out), operand(k, k_out)});
}

// The ignored label, the smoothing, the soft cap and the z-loss.
using LossSettings = std::tuple<std::int64_t, float, float, float>;

kernels::CrossEntropy Loss(const Arguments& as, const LossSettings& settings, const Array& logits,
                           const Array& labels, const Array& class_weights) {
  const auto [ignore_index, label_smoothing, softcap, z_loss] = settings;
  return {as.rows(),
          as.width(),
          as.In(logits),
          as.Flat<std::int64_t>(labels, as.rows()),
          as.Flat<float>(class_weights, as.width()),
          ignore_index,
          label_smoothing,
          softcap,
          z_loss};
}

void LossForward(const Launcher& launcher, const LossSettings& settings, const Array& logits,
                 const Array& labels, const Array& class_weights, const Array& losses,
                 const Array& statistics, const Array& predictions) {
  const Arguments as(launcher, logits);
  Run(launcher,
      kernels::CrossEntropyForward{Loss(as, settings, logits, labels, class_weights),
                                   as.Flat<float>(losses, as.rows()),
                                   as.Flat<float>(statistics, as.rows() * kStatisticsPerRow),
                                   as.Flat<std::int64_t>(predictions, as.rows())});
}

void LossBackward(const Launcher& launcher, const LossSettings& settings, const Array& logits,
                  const Array& labels, const Array& class_weights, const Array& statistics,
                  const Array& dlosses, const Array& dlogits) {
  const Arguments as(launcher, logits);
  const bool is_shared = dlosses.size() == 1;
  Run(launcher,
      kernels::CrossEntropyBackward{Loss(as, settings, logits, labels, class_weights),
                                    as.Flat<float>(statistics, as.rows() * kStatisticsPerRow),
                                    as.Flat<float>(dlosses, is_shared ? 1 : as.rows()),
                                    is_shared ? 0U : 1U, as.Out(dlogits)});
}

}  // namespace
}  // namespace paramd::python

NB_MODULE(_kernels, module) {
  using namespace paramd::python;  // NOLINT(google-build-using-namespace)
  const auto arg = nb::arg();
  const auto optional = nb::arg().none();

  nb::enum_<FloatType>(module, "FloatType")
      .value("F32", FloatType::kF32)
      .value("BF16", FloatType::kBF16)
      .value("F16", FloatType::kF16);
  nb::enum_<Norm::Form>(module, "NormForm")
      .value("LLAMA", Norm::Form::kLlama)
      .value("GEMMA", Norm::Form::kGemma)
      .value("LAYER", Norm::Form::kLayer);
  nb::enum_<Glu::Activation>(module, "Activation")
      .value("SILU", Glu::Activation::kSilu)
      .value("GELU_TANH", Glu::Activation::kGeluTanh);

  nb::class_<Launcher>(module, "Launcher")
      .def_static("on_cpu", &Launcher::OnCpu)
      .def_static("on_gpu", &Launcher::OnGpu)
      .def("norm_workspace", &Launcher::NormWorkspace)
      .def("norm_forward", NormForward, arg, arg, arg, optional, optional, arg, arg)
      .def("norm_backward", NormBackward, arg, arg, optional, arg, arg, arg, optional, optional,
           arg)
      .def("glu_forward", GluForward)
      .def("glu_backward", GluBackward)
      .def("rope", Rope)
      .def("loss_forward", LossForward, arg, arg, arg, optional, arg, arg, optional)
      .def("loss_backward", LossBackward, arg, arg, arg, optional, arg, arg, arg);

  module.def("new_output", NewOutput);
  module.def("release_pages", ReleasePages, nb::arg().noconvert());
  module.attr("STATISTICS_PER_ROW") = kStatisticsPerRow;
}
