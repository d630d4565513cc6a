// exp and tanh, accurate to about two units in the last place. Highway 1.0.3's own versions turn
// NaN into 0.
//
// Included once per SIMD target, hence the toggled guard.
#if defined(PARAMD_KERNELS_CPU_EXP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PARAMD_KERNELS_CPU_EXP_INL_H
#undef PARAMD_KERNELS_CPU_EXP_INL_H
#else
#define PARAMD_KERNELS_CPU_EXP_INL_H
#endif

#include <hwy/highway.h>

#include <numbers>

#include "kernels/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace paramd::kernels::cpu::HWY_NAMESPACE {

// exp(x) = power * (1 + rest). `power` is a power of two, or 0 where that would be denormal.
struct ExpParts {
  Vector power;
  Vector rest;
};

// x must be below 88.
HWY_INLINE ExpParts SplitExp(Vector x) {
  const auto underflows = hn::Lt(x, Splat(-87));
  x = hn::IfThenZeroElse(underflows, x);
  // The sum rounds x / ln 2 to an integer n, and leaves n + 127 in its low bits.
  const Vector rounder = Splat(0x1.8p23F + 127);
  const Vector shifted = hn::MulAdd(x, Splat(std::numbers::log2e_v<float>), rounder);
  const Vector n = hn::Sub(shifted, rounder);
  const Vector power =
      hn::BitCast(Tag(), hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Tag>(), shifted)));
  // ln 2 is split into two parts, of which the first is short enough for an exact product.
  constexpr double kShortLn2 = 355.0 / 512;
  Vector r = hn::NegMulAdd(n, Splat(kShortLn2), x);
  r = hn::NegMulAdd(n, Splat(static_cast<float>(std::numbers::ln2 - kShortLn2)), r);
  // Taylor's series, for |r| up to ln 2 / 2.
  Vector series = hn::MulAdd(Splat(1.0F / 5040), r, Splat(1.0F / 720));
  series = hn::MulAdd(series, r, Splat(1.0F / 120));
  series = hn::MulAdd(series, r, Splat(1.0F / 24));
  series = hn::MulAdd(series, r, Splat(1.0F / 6));
  series = hn::MulAdd(series, r, Splat(1.0F / 2));
  return {hn::IfThenZeroElse(underflows, power), hn::MulAdd(series, hn::Mul(r, r), r)};
}

HWY_INLINE Vector Exp(Vector x) {
  const auto [power, rest] = SplitExp(x);
  return hn::MulAdd(power, rest, power);
}

HWY_INLINE Vector Tanh(Vector x) {
  const auto [power, rest] = SplitExp(hn::Mul(hn::Abs(x), Splat(-2)));
  const Vector exp_minus_one = hn::MulAdd(power, rest, hn::Sub(power, Splat(1)));
  return hn::CopySign(hn::Div(exp_minus_one, hn::Add(exp_minus_one, Splat(2))), x);
}

}  // namespace paramd::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
