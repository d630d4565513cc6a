#include <algorithm>

#include "kernels/cpu/bands.h"
#include "kernels/cpu/training.h"

// Highway compiles the rest of this file once per SIMD target.
#define HWY_TARGET_INCLUDE "kernels/cpu/glu.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/cpu/exp-inl.h"

HWY_BEFORE_NAMESPACE();
namespace paramd::kernels::cpu::HWY_NAMESPACE {
namespace {

struct Activated {
  Vector value;
  Vector slope;
};

HWY_INLINE Activated Activate(SigmoidArgument argument, Vector a) {
  const Vector square = hn::Min(hn::Mul(a, a), Splat(kSaturatedSquare));
  const Vector cubic = hn::Mul(Splat(argument.cubic), square);
  const Vector u = hn::Mul(a, hn::Add(cubic, Splat(argument.linear)));
  // Both sigmoid(u) and 1 - sigmoid(u), without overflow or cancellation.
  const Vector e = Exp(hn::Neg(hn::Abs(u)));
  const Vector larger = hn::Div(Splat(1), hn::Add(e, Splat(1)));
  const Vector smaller = hn::Mul(e, larger);
  const Vector sigmoid = hn::IfThenElse(hn::Lt(u, Splat(0)), smaller, larger);
  const Vector du = hn::MulAdd(cubic, Splat(3), Splat(argument.linear));
  return {hn::Mul(a, sigmoid), hn::MulAdd(hn::Mul(a, hn::Mul(smaller, larger)), du, sigmoid)};
}

// Calls `body(row, begin, end)` for the rows' parts that hold elements [first, last) of them all.
template <class Body>
HWY_INLINE void ForEachRowPart(std::size_t width, std::size_t first, std::size_t last,
                               const Body& body) {
  for (std::size_t row = first / width; row * width < last; ++row) {
    const std::size_t start = row * width;
    body(row, std::max(first, start) - start, std::min(last - start, width));
  }
}

HWY_FLATTEN void GluElements(const GluForward& shared, std::size_t first, std::size_t last) {
  const GluForward pass = shared;
  const SigmoidArgument argument = ArgumentOf(pass.glu.activation);
  ForEachRowPart(pass.glu.width, first, last, [&](auto row, auto begin, auto end) HWY_ATTR {
    const Input gate = RowOf(pass.glu.gate, row);
    const Input up = RowOf(pass.glu.up, row);
    const Output y = RowOf(pass.y, row);
    ForEachPlace(begin, end, [&](auto at) HWY_ATTR {
      const Vector activated = Activate(argument, at.Load(gate)).value;
      at.Store(hn::Mul(Rounded(activated, gate.type), at.Load(up)), y);
    });
  });
}

HWY_FLATTEN void GluGradientElements(const GluBackward& shared, std::size_t first,
                                     std::size_t last) {
  const GluBackward pass = shared;
  const SigmoidArgument argument = ArgumentOf(pass.glu.activation);
  ForEachRowPart(pass.glu.width, first, last, [&](auto row, auto begin, auto end) HWY_ATTR {
    const Input gate = RowOf(pass.glu.gate, row);
    const Input up = RowOf(pass.glu.up, row);
    const Input dy = RowOf(pass.dy, row);
    const Output dgate = RowOf(pass.dgate, row);
    const Output dup = RowOf(pass.dup, row);
    ForEachPlace(begin, end, [&](auto at) HWY_ATTR {
      const auto [activated, slope] = Activate(argument, at.Load(gate));
      const Vector upstream = at.Load(dy);
      at.Store(hn::Mul(hn::Mul(upstream, at.Load(up)), slope), dgate);
      at.Store(hn::Mul(upstream, activated), dup);
    });
  });
}

}  // namespace
}  // namespace paramd::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paramd::kernels::cpu {

HWY_EXPORT(GluElements);
HWY_EXPORT(GluGradientElements);

// Bands of elements, so that one long row is shared too.

void Run(const GluForward& pass, Threads& threads) {
  Bands(pass.glu.rows * pass.glu.width, 1).Run(HWY_DYNAMIC_DISPATCH(GluElements), pass, threads);
}

void Run(const GluBackward& pass, Threads& threads) {
  Bands(pass.glu.rows * pass.glu.width, 1)
      .Run(HWY_DYNAMIC_DISPATCH(GluGradientElements), pass, threads);
}

}  // namespace paramd::kernels::cpu
#endif
