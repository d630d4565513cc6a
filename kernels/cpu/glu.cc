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
  // Computes both sigmoid(u) and 1 - sigmoid(u), without overflow or cancellation.
  const Vector e = Exp(hn::Neg(hn::Abs(u)));
  const Vector larger = hn::Div(Splat(1), hn::Add(e, Splat(1)));
  const Vector smaller = hn::Mul(e, larger);
  const Vector sigmoid = hn::IfThenElse(hn::Lt(u, Splat(0)), smaller, larger);
  const Vector du = hn::MulAdd(cubic, Splat(3), Splat(argument.linear));
  return {hn::Mul(a, sigmoid), hn::MulAdd(hn::Mul(a, hn::Mul(smaller, larger)), du, sigmoid)};
}

// Calls `body(row, begin, end)` for each row's part of the elements [first, last), which are
// counted across all rows.
template <class Body>
HWY_INLINE void ForEachRowPart(std::size_t width, std::size_t first, std::size_t last,
                               const Body& body) {
  for (std::size_t row = first / width; row * width < last; ++row) {
    const std::size_t start = row * width;
    body(row, std::max(first, start) - start, std::min(last - start, width));
  }
}

template <class Types>
HWY_FLATTEN HWY_NOINLINE void Gate(const GluForward& shared, std::size_t first, std::size_t last) {
  const GluForward pass = shared;
  const SigmoidArgument argument = ArgumentOf(pass.glu.activation);
  ForEachRowPart(pass.glu.width, first, last, [&](auto row, auto begin, auto end) HWY_ATTR {
    const Input gate = Row<Types>(pass.glu.gate, row);
    const Input up = Row<Types>(pass.glu.up, row);
    const Output y = Row<Types>(pass.y, row);
    ForEachPlace<Types>(begin, end, [&](auto at) HWY_ATTR {
      const Vector activated = Activate(argument, at.Load(gate)).value;
      at.Store(hn::Mul(Rounded(activated, gate.type), at.Load(up)), y);
    });
  });
}

void GluElements(const GluForward& pass, std::size_t first, std::size_t last) {
  WithTypes([&]<class Types>(Types) HWY_ATTR { Gate<Types>(pass, first, last); }, pass.glu.gate,
            pass.glu.up, pass.y);
}

template <class Types>
HWY_FLATTEN HWY_NOINLINE void Differentiate(const GluBackward& shared, std::size_t first,
                                            std::size_t last) {
  const GluBackward pass = shared;
  const SigmoidArgument argument = ArgumentOf(pass.glu.activation);
  ForEachRowPart(pass.glu.width, first, last, [&](auto row, auto begin, auto end) HWY_ATTR {
    const Input gate = Row<Types>(pass.glu.gate, row);
    const Input up = Row<Types>(pass.glu.up, row);
    const Input dy = Row<Types>(pass.dy, row);
    const Output dgate = Row<Types>(pass.dgate, row);
    const Output dup = Row<Types>(pass.dup, row);
    ForEachPlace<Types>(begin, end, [&](auto at) HWY_ATTR {
      const auto [activated, slope] = Activate(argument, at.Load(gate));
      const Vector upstream = at.Load(dy);
      at.Store(hn::Mul(hn::Mul(upstream, at.Load(up)), slope), dgate);
      at.Store(hn::Mul(upstream, activated), dup);
    });
  });
}

void GluGradientElements(const GluBackward& pass, std::size_t first, std::size_t last) {
  WithTypes([&]<class Types>(Types) HWY_ATTR { Differentiate<Types>(pass, first, last); },
            pass.glu.gate, pass.glu.up, pass.dy, pass.dgate, pass.dup);
}

}  // namespace
}  // namespace paramd::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paramd::kernels::cpu {

HWY_EXPORT(GluElements);
HWY_EXPORT(GluGradientElements);

// The bands are of elements instead of rows, so that threads can share one long row.

void Run(const GluForward& pass, Threads& threads) {
  Bands(pass.glu.rows * pass.glu.width, 1).Run(HWY_DYNAMIC_DISPATCH(GluElements), pass, threads);
}

void Run(const GluBackward& pass, Threads& threads) {
  Bands(pass.glu.rows * pass.glu.width, 1)
      .Run(HWY_DYNAMIC_DISPATCH(GluGradientElements), pass, threads);
}

}  // namespace paramd::kernels::cpu
#endif
