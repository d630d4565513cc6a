#include "kernels/optimizer.h"

#include <cmath>
#include <limits>

namespace paramd::kernels {
namespace {

constexpr float kLeastNormal = std::numeric_limits<float>::min();

// The root of a denormal is below 1.1e-19, which is lost in rounding beside an eps of this size.
constexpr double kEpsThatHidesDenormals = 1e-11;

UpdateRule::Kind SgdKind(const SgdOptions& options) {
  if (options.momentum == 0) return UpdateRule::Kind::kSgd;
  return options.nesterov ? UpdateRule::Kind::kSgdNesterov : UpdateRule::Kind::kSgdMomentum;
}

}  // namespace

UpdateRule AdamRule(const AdamOptions& options, std::uint64_t step, double gradient_scale) {
  const double bias1 = 1 - std::pow(options.beta1, static_cast<double>(step));
  const double bias2 = 1 - std::pow(options.beta2, static_cast<double>(step));
  const double decoupled_decay = options.decoupled_decay ? options.weight_decay : 0;
  return {
      .kind = UpdateRule::Kind::kAdam,
      .gradient_scale = static_cast<float>(gradient_scale),
      .l2_decay = static_cast<float>(options.decoupled_decay ? 0 : options.weight_decay),
      .weight_keep = static_cast<float>(1 - options.lr * decoupled_decay),
      .step_size = static_cast<float>(options.lr / bias1),
      .beta1 = static_cast<float>(options.beta1),
      .one_minus_beta1 = static_cast<float>(1 - options.beta1),
      .beta2 = static_cast<float>(options.beta2),
      .one_minus_beta2 = static_cast<float>(1 - options.beta2),
      .inverse_sqrt_bias2 = static_cast<float>(1 / std::sqrt(bias2)),
      .eps = static_cast<float>(options.eps),
      .least_moment = options.eps >= kEpsThatHidesDenormals ? kLeastNormal : 0,
  };
}

UpdateRule SgdRule(const SgdOptions& options, double gradient_scale) {
  return {
      .kind = SgdKind(options),
      .gradient_scale = static_cast<float>(gradient_scale),
      .l2_decay = static_cast<float>(options.weight_decay),
      .weight_keep = 1,
      .step_size = static_cast<float>(options.lr),
      .beta1 = static_cast<float>(options.momentum),
      .least_moment = kLeastNormal,
  };
}

UpdateRule LionRule(const LionOptions& options, double gradient_scale) {
  return {
      .kind = UpdateRule::Kind::kLion,
      .gradient_scale = static_cast<float>(gradient_scale),
      .weight_keep = static_cast<float>(1 - options.lr * options.weight_decay),
      .step_size = static_cast<float>(options.lr),
      .beta1 = static_cast<float>(options.beta1),
      .one_minus_beta1 = static_cast<float>(1 - options.beta1),
      .beta2 = static_cast<float>(options.beta2),
      .one_minus_beta2 = static_cast<float>(1 - options.beta2),
      .least_moment = 0,  // Even a tiny moment's sign moves the weight by a whole step.
  };
}

UpdateRule AdagradRule(const AdagradOptions& options, std::uint64_t step, double gradient_scale) {
  const double slowdown = 1 + static_cast<double>(step - 1) * options.lr_decay;
  return {
      .kind = UpdateRule::Kind::kAdagrad,
      .gradient_scale = static_cast<float>(gradient_scale),
      .l2_decay = static_cast<float>(options.weight_decay),
      .weight_keep = 1,
      .step_size = static_cast<float>(options.lr / slowdown),
      .eps = static_cast<float>(options.eps),
      .least_moment = 0,  // The sum never decays.
  };
}

}  // namespace paramd::kernels
