// What the SIMD and CUDA training kernels share: addressing, and the scalar work at a row's ends.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/anywhere.h"
#include "kernels/training.h"

namespace paramd::kernels {

template <typename Void>
PARAMD_ANYWHERE Void* Advance(Void* data, FloatType type, std::size_t elements) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  return static_cast<Byte*>(data) + elements * (type == FloatType::kF32 ? 4 : 2);
}

template <typename Void>
PARAMD_ANYWHERE Rows<Void> RowOf(Rows<Void> rows, std::size_t row, std::size_t column = 0) {
  return {Advance(rows.data, rows.type, row * rows.stride + column), rows.type};
}

// Returns one token's heads as rows, starting at head `first`.
template <typename Void>
PARAMD_ANYWHERE Rows<Void> HeadsOf(const Heads<Void>& heads, std::size_t batch, std::size_t token,
                                   std::size_t first = 0) {
  const std::size_t offset =
      batch * heads.batch_stride + token * heads.token_stride + first * heads.head_stride;
  return {Advance(heads.data, heads.type, offset), heads.type, heads.head_stride};
}

// A norm's workspace, with `parts` rows of partial sums for each gradient. A pointer is null if its
// gradient is not wanted.
struct ParameterSums {
  float* weight;
  float* bias;
};

inline ParameterSums SumsIn(const NormBackward& pass, std::size_t parts) {
  const bool has_weight = pass.dweight.data != nullptr;
  float* const after_weight = pass.workspace + (has_weight ? parts * pass.norm.width : 0);
  return {has_weight ? pass.workspace : nullptr,
          pass.dbias.data != nullptr ? after_weight : nullptr};
}

// Both activations are a * sigmoid(a * (linear + cubic * a^2)).
struct SigmoidArgument {
  float linear;
  float cubic;
};

// a^2 is capped at this value, which avoids 0 * infinity. The sigmoid is 0 or 1 long before.
inline constexpr float kSaturatedSquare = 1e6;

PARAMD_ANYWHERE SigmoidArgument ArgumentOf(Glu::Activation activation) {
  constexpr double kGelu = 1.5957691216057308;  // 2 * sqrt(2 / pi).
  if (activation == Glu::Activation::kSilu) return {1, 0};
  return {static_cast<float>(kGelu), static_cast<float>(kGelu * 0.044715)};
}

PARAMD_ANYWHERE bool HasClass(const CrossEntropy& loss, std::int64_t label) {
  return label != loss.ignore_index && static_cast<std::uint64_t>(label) < loss.classes;
}

// The loss and the gradient of a row whose label has no class.
PARAMD_ANYWHERE float WithoutClass(const CrossEntropy& loss, std::int64_t label) {
  return label == loss.ignore_index ? 0 : NAN;
}

// Sums over one row's capped logits z, and the classes' weights w.
struct LogitSums {
  float max = -FLT_MAX;       // Finite, so that a stretch of -infinity adds 0 and not NaN.
  float exponentials = 0;     // The sum of exp(z - max).
  float weighted_logits = 0;  // The sum of w * z, if labels are smoothed.
  float weights = 0;          // The sum of w, if labels are smoothed.
};

struct RowLoss {
  float loss;
  float softmax_factor;  // d loss / d z has the term softmax_factor * exp(z - max).
};

PARAMD_ANYWHERE RowLoss LossOf(const CrossEntropy& loss, const LogitSums& sums, float label_logit,
                               float label_weight) {
  // The logarithm is kept apart from the max, since adding a large max would round its digits away.
  const float log_sum = logf(sums.exponentials);
  const float log_sum_exp = sums.max + log_sum;
  float slope = (1 - loss.label_smoothing) * label_weight;
  float value = slope * ((sums.max - label_logit) + log_sum);
  if (loss.label_smoothing != 0) {
    const float share = loss.label_smoothing / static_cast<float>(loss.classes);
    value += share * (sums.weights * log_sum_exp - sums.weighted_logits);
    slope += share * sums.weights;
  }
  if (loss.z_loss != 0) {
    value += loss.z_loss * label_weight * log_sum_exp * log_sum_exp;
    slope += 2 * loss.z_loss * label_weight * log_sum_exp;
  }
  return {value, slope / sums.exponentials};
}

// d loss / d z = softmax * exp(z - max) - smoothing * w, minus `label` for the label's class. The
// logit's gradient is that times the slope of the soft cap.
struct GradientTerms {
  float softmax;
  float smoothing;
  float label;
};

PARAMD_ANYWHERE GradientTerms TermsOf(const CrossEntropy& loss, float softmax_factor,
                                      float label_weight, float dloss) {
  return {dloss * softmax_factor, dloss * loss.label_smoothing / static_cast<float>(loss.classes),
          dloss * (1 - loss.label_smoothing) * label_weight};
}

}  // namespace paramd::kernels
