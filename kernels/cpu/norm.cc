#include <algorithm>
#include <cmath>

#include "kernels/cpu/bands.h"
#include "kernels/cpu/training.h"

// Highway compiles the rest of this file once per SIMD target.
#define HWY_TARGET_INCLUDE "kernels/cpu/norm.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace paramd::kernels::cpu::HWY_NAMESPACE {
namespace {

// Returns the mean of `term(place)` over a row. Blocks are added in double precision, so a wide row
// loses no accuracy.
template <class Types, class Term>
HWY_INLINE float Mean(std::size_t width, const Term& term) {
  constexpr std::size_t kBlock = 64 * kLanes;
  double total = 0;
  for (std::size_t begin = 0; begin < width; begin += kBlock) {
    Vector sum = Splat(0);
    ForEachPlace<Types>(begin, std::min(begin + kBlock, width),
                        [&](auto at) HWY_ATTR { sum = hn::Add(sum, at.Padded(term(at))); });
    total += Sum(sum);
  }
  return static_cast<float>(total / static_cast<double>(width));
}

template <class Place>
HWY_INLINE Vector Gain(const Norm& norm, Place at) {
  if (norm.weight.data == nullptr) return Splat(1);
  const Vector weight = at.Load(norm.weight);
  return norm.form == Norm::Form::kGemma ? hn::Add(weight, Splat(1)) : weight;
}

// Kernels work on a copy of their pass: stores cannot alias it, so its fields stay in registers.
template <class Types>
HWY_FLATTEN HWY_NOINLINE void Normalise(const NormForward& shared, std::size_t begin,
                                        std::size_t end) {
  const NormForward pass = shared;
  const Norm& norm = pass.norm;
  const bool rounds = norm.form == Norm::Form::kLlama;
  for (std::size_t row = begin; row < end; ++row) {
    const Input x = Row<Types>(norm.x, row);
    const Output y = Row<Types>(pass.y, row);
    const auto element = [&](auto at) HWY_ATTR { return at.Load(x); };
    const float mean = norm.form == Norm::Form::kLayer ? Mean<Types>(norm.width, element) : 0;
    const float variance = Mean<Types>(norm.width, [&](auto at) HWY_ATTR {
      const Vector centred = hn::Sub(element(at), Splat(mean));
      return hn::Mul(centred, centred);
    });
    const float scale = 1 / std::sqrt(variance + pass.eps);
    pass.statistics[row * kStatisticsPerRow] = mean;
    pass.statistics[row * kStatisticsPerRow + 1] = scale;
    ForEachPlace<Types>(0, norm.width, [&](auto at) HWY_ATTR {
      at.Prefetch(Row<Types>(norm.x, row + 1));
      const Vector normal = hn::Mul(hn::Sub(at.Load(x), Splat(mean)), Splat(scale));
      const Vector scaled = hn::Mul(rounds ? Rounded(normal, x.type) : normal, Gain(norm, at));
      at.Store(pass.bias.data == nullptr ? scaled : hn::Add(scaled, at.Load(pass.bias)), y);
    });
  }
}

void NormRows(const NormForward& pass, std::size_t begin, std::size_t end) {
  WithTypes([&]<class Types>(Types) HWY_ATTR { Normalise<Types>(pass, begin, end); }, pass.norm.x,
            pass.norm.weight, pass.bias, pass.y);
}

// Adds the rows' contributions to `weight_sums` and `bias_sums`, either of which may be null.
template <class Types>
HWY_FLATTEN HWY_NOINLINE void Differentiate(const NormBackward& shared, std::size_t begin,
                                            std::size_t end, float* weight_sums, float* bias_sums) {
  const NormBackward pass = shared;
  const Norm& norm = pass.norm;
  const Output dweight{weight_sums, FloatType::kF32};
  const Output dbias{bias_sums, FloatType::kF32};
  for (std::size_t row = begin; row < end; ++row) {
    const Input x = Row<Types>(norm.x, row);
    const Input dy = Row<Types>(pass.dy, row);
    const Output dx = Row<Types>(pass.dx, row);
    const Vector mean = Splat(pass.statistics[row * kStatisticsPerRow]);
    const Vector scale = Splat(pass.statistics[row * kStatisticsPerRow + 1]);
    const auto normal = [&](auto at) HWY_ATTR { return hn::Mul(hn::Sub(at.Load(x), mean), scale); };
    const auto dnormal = [&](auto at) HWY_ATTR { return hn::Mul(at.Load(dy), Gain(norm, at)); };
    const float shift = norm.form == Norm::Form::kLayer ? Mean<Types>(norm.width, dnormal) : 0;
    const float along =
        Mean<Types>(norm.width, [&](auto at) HWY_ATTR { return hn::Mul(dnormal(at), normal(at)); });
    ForEachPlace<Types>(0, norm.width, [&](auto at) HWY_ATTR {
      at.Prefetch(Row<Types>(norm.x, row + 1));
      at.Prefetch(Row<Types>(pass.dy, row + 1));
      const Vector direction = normal(at);
      const Vector upstream = at.Load(dy);
      const Vector centred = hn::Sub(dnormal(at), Splat(shift));
      at.Store(hn::Mul(hn::NegMulAdd(direction, Splat(along), centred), scale), dx);
      const auto sums = at.InFloats();
      if (weight_sums != nullptr)
        sums.Store(hn::MulAdd(upstream, direction, sums.Load(dweight)), dweight);
      if (bias_sums != nullptr) sums.Store(hn::Add(upstream, sums.Load(dbias)), dbias);
    });
  }
}

void NormGradientRows(const NormBackward& pass, std::size_t begin, std::size_t end,
                      float* weight_sums, float* bias_sums) {
  WithTypes([&]<class Types>(Types)
                HWY_ATTR { Differentiate<Types>(pass, begin, end, weight_sums, bias_sums); },
            pass.norm.x, pass.norm.weight, pass.dy, pass.dx);
}

void AddBands(const float* of_bands, std::size_t bands, std::size_t width, Output total) {
  const Input sums{of_bands, FloatType::kF32, width};
  ForEachPlace<AnyTypes>(0, width, [&](auto at) HWY_ATTR {
    Vector sum = Splat(0);
    for (std::size_t band = 0; band < bands; ++band) sum = hn::Add(sum, at.Load(RowOf(sums, band)));
    at.Store(sum, total);
  });
}

}  // namespace
}  // namespace paramd::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paramd::kernels::cpu {

HWY_EXPORT(NormRows);
HWY_EXPORT(NormGradientRows);
HWY_EXPORT(AddBands);

namespace {

// There are few bands, since each needs its own sums for each parameter.
Bands GradientBands(std::size_t rows, std::size_t width) { return {rows, width, /*most=*/64}; }

}  // namespace

std::size_t NormWorkspace(std::size_t rows, std::size_t width) {
  return GradientBands(rows, width).count() * width;
}

void Run(const NormForward& pass, Threads& threads) {
  Bands(pass.norm.rows, pass.norm.width).Run(HWY_DYNAMIC_DISPATCH(NormRows), pass, threads);
}

void Run(const NormBackward& pass, Threads& threads) {
  const std::size_t width = pass.norm.width;
  const Bands bands = GradientBands(pass.norm.rows, width);
  const ParameterSums sums = SumsIn(pass, bands.count());
  bands.ForEach(threads, [&](std::size_t band, std::size_t begin, std::size_t end) {
    const auto cleared = [&](float* all) {
      return all == nullptr ? nullptr : std::fill_n(all + band * width, width, 0.0F) - width;
    };
    HWY_DYNAMIC_DISPATCH(NormGradientRows)(pass, begin, end, cleared(sums.weight),
                                           cleared(sums.bias));
  });
  const auto add_bands = HWY_DYNAMIC_DISPATCH(AddBands);
  if (pass.dweight.data != nullptr) add_bands(sums.weight, bands.count(), width, pass.dweight);
  if (pass.dbias.data != nullptr) add_bands(sums.bias, bands.count(), width, pass.dbias);
}

}  // namespace paramd::kernels::cpu
#endif
