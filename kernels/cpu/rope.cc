#include <cstddef>

#include "kernels/cpu/bands.h"
#include "kernels/cpu/training.h"

// Highway compiles the rest of this file once per SIMD target.
#define HWY_TARGET_INCLUDE "kernels/cpu/rope.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace paramd::kernels::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE void RotateHeads(const Rope& rope, const Rope::Operand& operand, std::size_t batch,
                            std::size_t token) {
  const std::size_t half = rope.rotated_width / 2;
  const Input cos = HeadsOf(rope.cos, batch, token);
  const Input sin = HeadsOf(rope.sin, batch, token);
  const Input from = HeadsOf(operand.from, batch, token);
  const Output to = HeadsOf(operand.to, batch, token);
  ForEachPlace(0, half, [&](auto at) HWY_ATTR {
    const Vector cos_low = at.Load(cos);
    const Vector cos_high = at.Load(RowOf(cos, 0, half));
    const Vector sin_low = hn::Neg(at.Load(sin));
    const Vector sin_high = at.Load(RowOf(sin, 0, half));
    // Backward applies the transpose.
    const Vector into_low = rope.backward ? sin_high : sin_low;
    const Vector into_high = rope.backward ? sin_low : sin_high;
    for (std::size_t head = 0; head < operand.heads; ++head) {
      const Vector low = at.Load(RowOf(from, head));
      const Vector high = at.Load(RowOf(from, head, half));
      at.Store(hn::MulAdd(high, into_low, hn::Mul(low, cos_low)), RowOf(to, head));
      at.Store(hn::MulAdd(low, into_high, hn::Mul(high, cos_high)), RowOf(to, head, half));
    }
  });
  ForEachPlace(rope.rotated_width, rope.width, [&](auto at) HWY_ATTR {
    for (std::size_t head = 0; head < operand.heads; ++head) {
      at.Store(at.Load(RowOf(from, head)), RowOf(to, head));
    }
  });
}

HWY_FLATTEN void RopeTokens(const Rope& shared, std::size_t begin, std::size_t end) {
  const Rope rope = shared;
  for (std::size_t i = begin; i < end; ++i) {
    for (const Rope::Operand& operand : {rope.q, rope.k}) {
      if (operand.heads > 0) RotateHeads(rope, operand, i / rope.tokens, i % rope.tokens);
    }
  }
}

}  // namespace
}  // namespace paramd::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paramd::kernels::cpu {

HWY_EXPORT(RopeTokens);

void Run(const Rope& pass, Threads& threads) {
  Bands(pass.batch * pass.tokens, (pass.q.heads + pass.k.heads) * pass.width)
      .Run(HWY_DYNAMIC_DISPATCH(RopeTokens), pass, threads);
}

}  // namespace paramd::kernels::cpu
#endif
