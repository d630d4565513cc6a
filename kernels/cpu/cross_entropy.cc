#include <algorithm>
#include <cmath>
#include <cstdint>

#include "kernels/cpu/bands.h"
#include "kernels/cpu/training.h"

// Highway compiles the rest of this file once per SIMD target.
#define HWY_TARGET_INCLUDE "kernels/cpu/cross_entropy.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/cpu/exp-inl.h"

HWY_BEFORE_NAMESPACE();
namespace paramd::kernels::cpu::HWY_NAMESPACE {
namespace {

// A row is summed in blocks that stay in the L1 cache, so that memory is read once.
constexpr std::size_t kBlockClasses = 2048;

HWY_INLINE Vector Capped(Vector logits, float softcap) {
  if (softcap == 0) return logits;
  return hn::Mul(Tanh(hn::Mul(logits, Splat(1 / softcap))), Splat(softcap));
}

template <class Place>
HWY_INLINE Vector ClassWeights(const CrossEntropy& loss, Place at) {
  if (loss.class_weights == nullptr) return at.Padded(Splat(1));
  return at.InFloats().Load(Input{loss.class_weights, FloatType::kF32});
}

float LabelWeight(const CrossEntropy& loss, std::int64_t label) {
  return loss.class_weights == nullptr ? 1 : loss.class_weights[label];
}

HWY_INLINE Vector LoadOne(Input row, std::size_t column) {
  return Place<AnyTypes, false>{column, 1}.Load(row);
}

// The maximum may miss a NaN. That is harmless, since the sum of the exponentials will have it.
template <class Types>
HWY_INLINE float MaxLogit(Input logits, std::size_t begin, std::size_t end) {
  Vector max = Splat(-INFINITY);
  ForEachPlace<Types>(begin, end, [&](auto at) HWY_ATTR {
    max = hn::Max(max, at.Padded(at.Load(logits), -INFINITY));
  });
  return hn::GetLane(hn::MaxOfLanes(Tag(), max));
}

std::int64_t FindLogit(Input logits, std::size_t begin, std::size_t end, float value) {
  std::int64_t first = -1;
  ForEachPlace<AnyTypes>(begin, end, [&](auto at) HWY_ATTR {
    const auto lane =
        hn::FindFirstTrue(Tag(), hn::Eq(at.Padded(at.Load(logits), NAN), Splat(value)));
    if (first < 0 && lane >= 0) first = static_cast<std::int64_t>(at.column) + lane;
  });
  return first;
}

template <class Types>
HWY_INLINE LogitSums SumRow(const CrossEntropy& loss, Input logits, std::int64_t* prediction) {
  float best = -INFINITY;
  float max = LogitSums().max;
  double exponentials = 0;
  double weighted_logits = 0;
  double weights = 0;
  for (std::size_t begin = 0; begin < loss.classes; begin += kBlockClasses) {
    const std::size_t end = std::min(begin + kBlockClasses, loss.classes);
    const float block_best = MaxLogit<Types>(logits, begin, end);
    if (prediction != nullptr && block_best > best) {
      *prediction = FindLogit(logits, begin, end, best = block_best);
    }
    if (const float top = hn::GetLane(Capped(Splat(block_best), loss.softcap)); top > max) {
      exponentials *= std::exp(static_cast<double>(max) - top);
      max = top;
    }
    Vector block_exponentials = Splat(0);
    Vector block_logits = Splat(0);
    Vector block_weights = Splat(0);
    ForEachPlace<Types>(begin, end, [&](auto at) HWY_ATTR {
      at.Prefetch(Row<Types>(logits, 0, kBlockClasses));
      const Vector z = Capped(at.Load(logits), loss.softcap);
      block_exponentials = hn::Add(block_exponentials, at.Padded(Exp(hn::Sub(z, Splat(max)))));
      if (loss.label_smoothing == 0) return;
      const Vector w = ClassWeights(loss, at);
      block_logits = hn::MulAdd(w, z, block_logits);
      block_weights = hn::Add(block_weights, w);
    });
    exponentials += Sum(block_exponentials);
    weighted_logits += Sum(block_logits);
    weights += Sum(block_weights);
  }
  return {max, static_cast<float>(exponentials), static_cast<float>(weighted_logits),
          static_cast<float>(weights)};
}

template <class Types>
HWY_FLATTEN HWY_NOINLINE void Score(const CrossEntropyForward& shared, std::size_t begin,
                                    std::size_t end) {
  const CrossEntropyForward pass = shared;
  const CrossEntropy& loss = pass.loss;
  for (std::size_t row = begin; row < end; ++row) {
    const std::int64_t label = loss.labels[row];
    std::int64_t* const prediction = pass.predictions == nullptr ? nullptr : pass.predictions + row;
    if (prediction != nullptr) *prediction = -1;
    if (!HasClass(loss, label)) {
      pass.losses[row] = WithoutClass(loss, label);
      continue;
    }
    const Input logits = Row<Types>(loss.logits, row);
    const LogitSums sums = SumRow<Types>(loss, logits, prediction);
    const float label_logit = hn::GetLane(Capped(LoadOne(logits, label), loss.softcap));
    const RowLoss result = LossOf(loss, sums, label_logit, LabelWeight(loss, label));
    pass.losses[row] = result.loss;
    pass.statistics[row * kStatisticsPerRow] = sums.max;
    pass.statistics[row * kStatisticsPerRow + 1] = result.softmax_factor;
  }
}

void LossRows(const CrossEntropyForward& pass, std::size_t begin, std::size_t end) {
  WithTypes([&]<class Types>(Types) HWY_ATTR { Score<Types>(pass, begin, end); }, pass.loss.logits);
}

template <class Types>
HWY_FLATTEN HWY_NOINLINE void Differentiate(const CrossEntropyBackward& shared, std::size_t begin,
                                            std::size_t end) {
  const CrossEntropyBackward pass = shared;
  const CrossEntropy& loss = pass.loss;
  for (std::size_t row = begin; row < end; ++row) {
    const std::int64_t label = loss.labels[row];
    const Input logits = Row<Types>(loss.logits, row);
    const Output dlogits = Row<Types>(pass.dlogits, row);
    if (!HasClass(loss, label)) {
      const Vector fill = Splat(WithoutClass(loss, label));
      ForEachPlace<Types>(0, loss.classes, [&](auto at) HWY_ATTR { at.Store(fill, dlogits); });
      continue;
    }
    const Vector max = Splat(pass.statistics[row * kStatisticsPerRow]);
    const GradientTerms terms =
        TermsOf(loss, pass.statistics[row * kStatisticsPerRow + 1], LabelWeight(loss, label),
                pass.dlosses[row * pass.dlosses_stride]);
    const auto gradient = [&](auto at, float label_term) HWY_ATTR {
      const Vector z = Capped(at.Load(logits), loss.softcap);
      Vector dz = hn::MulSub(Exp(hn::Sub(z, max)), Splat(terms.softmax), Splat(label_term));
      if (loss.label_smoothing != 0) {
        dz = hn::NegMulAdd(ClassWeights(loss, at), Splat(terms.smoothing), dz);
      }
      if (loss.softcap == 0) return dz;
      const Vector tanh = hn::Mul(z, Splat(1 / loss.softcap));
      return hn::Mul(dz, hn::NegMulAdd(tanh, tanh, Splat(1)));
    };
    // The label's gradient is computed first, since `dlogits` may overwrite the logits.
    const Place<AnyTypes, false> at_label{static_cast<std::size_t>(label), 1};
    const Vector of_label = gradient(at_label, terms.label);
    ForEachPlace<Types>(0, loss.classes,
                        [&](auto at) HWY_ATTR { at.Store(gradient(at, 0), dlogits); });
    at_label.Store(of_label, dlogits);
  }
}

void LossGradientRows(const CrossEntropyBackward& pass, std::size_t begin, std::size_t end) {
  WithTypes([&]<class Types>(Types) HWY_ATTR { Differentiate<Types>(pass, begin, end); },
            pass.loss.logits, pass.dlogits);
}

}  // namespace
}  // namespace paramd::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paramd::kernels::cpu {

HWY_EXPORT(LossRows);
HWY_EXPORT(LossGradientRows);

void Run(const CrossEntropyForward& pass, Threads& threads) {
  Bands(pass.loss.rows, pass.loss.classes).Run(HWY_DYNAMIC_DISPATCH(LossRows), pass, threads);
}

void Run(const CrossEntropyBackward& pass, Threads& threads) {
  Bands(pass.loss.rows, pass.loss.classes)
      .Run(HWY_DYNAMIC_DISPATCH(LossGradientRows), pass, threads);
}

}  // namespace paramd::kernels::cpu
#endif
