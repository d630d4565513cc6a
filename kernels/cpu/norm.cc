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

// Kernels work on a copy of their pass: stores cannot alias it, so its fields stay in registers.

template <class Place>
HWY_INLINE Vector Gain(const Norm& norm, Place at) {
  if (norm.weight.data == nullptr) return Splat(1);
  const Vector weight = at.Load(norm.weight);
  return norm.form == Norm::Form::kGemma ? hn::Add(weight, Splat(1)) : weight;
}

HWY_FLATTEN void NormRows(const NormForward& shared, std::size_t begin, std::size_t end) {
  const NormForward pass = shared;
  const Norm& norm = pass.norm;
  const auto width = static_cast<float>(norm.width);
  const FloatType normal_type = norm.form == Norm::Form::kLlama ? norm.x.type : FloatType::kF32;
  for (std::size_t row = begin; row < end; ++row) {
    const Input x = RowOf(norm.x, row);
    const Output y = RowOf(pass.y, row);
    Vector sum = Splat(0);
    if (norm.form == Norm::Form::kLayer) {
      ForEachPlace(0, norm.width, [&](auto at) HWY_ATTR { sum = hn::Add(sum, at.Load(x)); });
    }
    const float mean = Sum(sum) / width;
    Vector squares = Splat(0);
    ForEachPlace(0, norm.width, [&](auto at) HWY_ATTR {
      const Vector centred = at.Padded(hn::Sub(at.Load(x), Splat(mean)));
      squares = hn::MulAdd(centred, centred, squares);
    });
    const float scale = 1 / std::sqrt(Sum(squares) / width + pass.eps);
    pass.statistics[row * kStatisticsPerRow] = mean;
    pass.statistics[row * kStatisticsPerRow + 1] = scale;
    ForEachPlace(0, norm.width, [&](auto at) HWY_ATTR {
      const Vector normal = hn::Mul(hn::Sub(at.Load(x), Splat(mean)), Splat(scale));
      const Vector scaled = hn::Mul(Rounded(normal, normal_type), Gain(norm, at));
      at.Store(pass.bias.data == nullptr ? scaled : hn::Add(scaled, at.Load(pass.bias)), y);
    });
  }
}

// Adds the rows' part of each parameter's gradient to its sums, unless those are null.
HWY_FLATTEN void NormGradientRows(const NormBackward& shared, std::size_t begin, std::size_t end,
                                  float* weight_sums, float* bias_sums) {
  const NormBackward pass = shared;
  const Norm& norm = pass.norm;
  const auto width = static_cast<float>(norm.width);
  const Output dweight{weight_sums, FloatType::kF32};
  const Output dbias{bias_sums, FloatType::kF32};
  for (std::size_t row = begin; row < end; ++row) {
    const Input x = RowOf(norm.x, row);
    const Input dy = RowOf(pass.dy, row);
    const Output dx = RowOf(pass.dx, row);
    const Vector mean = Splat(pass.statistics[row * kStatisticsPerRow]);
    const Vector scale = Splat(pass.statistics[row * kStatisticsPerRow + 1]);
    Vector shift = Splat(0);
    Vector along = Splat(0);
    ForEachPlace(0, norm.width, [&](auto at) HWY_ATTR {
      const Vector dnormal = hn::Mul(at.Load(dy), Gain(norm, at));
      shift = hn::Add(shift, dnormal);
      along = hn::MulAdd(dnormal, hn::Mul(hn::Sub(at.Load(x), mean), scale), along);
    });
    shift = Splat(norm.form == Norm::Form::kLayer ? Sum(shift) / width : 0);
    along = Splat(Sum(along) / width);
    ForEachPlace(0, norm.width, [&](auto at) HWY_ATTR {
      const Vector normal = hn::Mul(hn::Sub(at.Load(x), mean), scale);
      const Vector upstream = at.Load(dy);
      const Vector centred = hn::MulSub(upstream, Gain(norm, at), shift);
      at.Store(hn::Mul(hn::NegMulAdd(normal, along, centred), scale), dx);
      if (weight_sums != nullptr) at.Store(hn::MulAdd(upstream, normal, at.Load(dweight)), dweight);
      if (bias_sums != nullptr) at.Store(hn::Add(upstream, at.Load(dbias)), dbias);
    });
  }
}

void AddBands(const float* of_bands, std::size_t bands, std::size_t width, Output total) {
  const Input sums{of_bands, FloatType::kF32, width};
  ForEachPlace(0, width, [&](auto at) HWY_ATTR {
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

// Each band has its own sums for each parameter, so there are few.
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
    HWY_DYNAMIC_DISPATCH(NormGradientRows)(pass, begin, end, cleared(sums.weight), cleared(sums.bias));
  });
  const auto add_bands = HWY_DYNAMIC_DISPATCH(AddBands);
  if (pass.dweight.data != nullptr) add_bands(sums.weight, bands.count(), width, pass.dweight);
  if (pass.dbias.data != nullptr) add_bands(sums.bias, bands.count(), width, pass.dbias);
}

}  // namespace paramd::kernels::cpu
#endif
