#include "kernels/reference/optimizer.h"

#include <cmath>
#include <cstddef>
#include <span>

#include "kernels/reference/floats.h"

namespace paramd::kernels::reference {
namespace {

float Flushed(float moment, const UpdateRule& rule) {
  return std::abs(moment) < rule.least_moment ? 0 : moment;
}

// torch.optim.SGD without dampening: b = momentum b + g, and the direction is b, or with Nesterov
// g + momentum b.
float MomentumDirection(const UpdateRule& rule, float g, float& buffer) {
  const float b = rule.beta1 * buffer + g;
  buffer = Flushed(b, rule);
  return rule.kind == UpdateRule::Kind::kSgdNesterov ? g + rule.beta1 * b : b;
}

// torch.optim.Adam: m = beta1 m + (1 - beta1) g, v = beta2 v + (1 - beta2) g^2, and the direction
// is m / (sqrt(v / (1 - beta2^t)) + eps). The bias correction of m is part of the step size.
float AdamDirection(const UpdateRule& rule, float g, float& first_moment, float& second_moment) {
  const float m = rule.beta1 * first_moment + rule.one_minus_beta1 * g;
  const float v = rule.beta2 * second_moment + rule.one_minus_beta2 * g * g;
  first_moment = Flushed(m, rule);
  second_moment = Flushed(v, rule);
  return m / (std::sqrt(v) * rule.inverse_sqrt_bias2 + rule.eps);
}

// Lion (Chen et al., 2023): the direction is the sign of beta1 m + (1 - beta1) g, and only then
// m = beta2 m + (1 - beta2) g. Zero and NaN are their own signs.
float LionDirection(const UpdateRule& rule, float g, float& moment) {
  const float blend = rule.beta1 * moment + rule.one_minus_beta1 * g;
  moment = rule.beta2 * moment + rule.one_minus_beta2 * g;
  return std::abs(blend) > 0 ? std::copysign(1.0F, blend) : blend;
}

// torch.optim.Adagrad: s += g^2, and the direction is g / (sqrt(s) + eps).
float AdagradDirection(const UpdateRule& rule, float g, float& sum) {
  sum += g * g;
  return g / (std::sqrt(sum) + rule.eps);
}

float Direction(const UpdateSegment& segment, float g, std::size_t i) {
  const UpdateRule& rule = segment.rule;
  switch (rule.kind) {
    case UpdateRule::Kind::kSgd:
      return g;
    case UpdateRule::Kind::kAdam:
      return AdamDirection(rule, g, segment.first_moment[i], segment.second_moment[i]);
    case UpdateRule::Kind::kLion:
      return LionDirection(rule, g, segment.first_moment[i]);
    case UpdateRule::Kind::kAdagrad:
      return AdagradDirection(rule, g, segment.first_moment[i]);
    default:
      return MomentumDirection(rule, g, segment.first_moment[i]);
  }
}

}  // namespace

void Convert(const ConvertSegment& segment) {
  for (std::size_t i = 0; i < segment.count; ++i) {
    Store(Load(segment.from, segment.from_type, i), segment.to, segment.to_type, i);
  }
}

void Accumulate(const AccumulateSegment& segment) {
  for (std::size_t i = 0; i < segment.count; ++i) {
    const float gradient = Load(segment.gradient, segment.type, i);
    segment.sum[i] = segment.first ? gradient : segment.sum[i] + gradient;
  }
}

void Update(const UpdateSegment& segment) {
  const UpdateRule& rule = segment.rule;
  for (std::size_t i = 0; i < segment.count; ++i) {
    float& w = segment.master[i];
    float g = segment.gradient[i] * rule.gradient_scale;
    // The test avoids 0 * inf, which would turn an infinite weight into NaN.
    if (rule.l2_decay != 0) g += rule.l2_decay * w;
    w = w * rule.weight_keep - rule.step_size * Direction(segment, g, i);
    if (segment.weight_type != FloatType::kF32) Store(w, segment.weight, segment.weight_type, i);
  }
}

void Rescale(const RescaleSegment& segment) {
  for (float& value : std::span(segment.values, segment.count)) {
    value = segment.clamp(value) * segment.scale;
  }
}

double Measure(const NormSegment& segment, VectorNorm norm) {
  double partial = norm.OfNothing();
  for (const float value : std::span(segment.values, segment.count)) {
    partial = norm.Combine(partial, norm.OfValue(segment.clamp(value)));
  }
  return partial;
}

}  // namespace paramd::kernels::reference
