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

template <class Types>
HWY_INLINE void RotateHeads(const Rope& rope, const Rope::Operand& operand, std::size_t batch,
                            std::size_t token) {
  const std::size_t half = rope.rotated_width / 2;
  const Input cos = HeadsOf(rope.cos, batch, token);
  const Input sin = HeadsOf(rope.sin, batch, token);
  const Input from = HeadsOf(operand.from, batch, token);
  const Output to = HeadsOf(operand.to, batch, token);
  // Backward applies the transpose.
  const Input sin_into_low = Row<Types>(sin, 0, rope.backward ? half : 0);
  const Input sin_into_high = Row<Types>(sin, 0, rope.backward ? 0 : half);
  const Vector sign = Splat(rope.backward ? -1 : 1);
  for (std::size_t head = 0; head < operand.heads; ++head) {
    ForEachPlace<Types>(0, half, [&](auto at) HWY_ATTR {
      const Vector low = at.Load(Row<Types>(from, head));
      const Vector high = at.Load(Row<Types>(from, head, half));
      at.Store(
          hn::NegMulAdd(high, hn::Mul(sign, at.Load(sin_into_low)), hn::Mul(low, at.Load(cos))),
          Row<Types>(to, head));
      at.Store(hn::MulAdd(low, hn::Mul(sign, at.Load(sin_into_high)),
                          hn::Mul(high, at.Load(Row<Types>(cos, 0, half)))),
               Row<Types>(to, head, half));
    });
    ForEachPlace<Types>(rope.rotated_width, rope.width, [&](auto at) HWY_ATTR {
      at.Store(at.Load(Row<Types>(from, head)), Row<Types>(to, head));
    });
  }
}

template <class Types>
HWY_FLATTEN HWY_NOINLINE void Rotate(const Rope& shared, std::size_t begin, std::size_t end) {
  const Rope rope = shared;
  for (std::size_t i = begin; i < end; ++i) {
    for (const Rope::Operand& operand : {rope.q, rope.k}) {
      if (operand.heads > 0) RotateHeads<Types>(rope, operand, i / rope.tokens, i % rope.tokens);
    }
  }
}

void RopeTokens(const Rope& rope, std::size_t begin, std::size_t end) {
  WithTypes([&]<class Types>(Types) HWY_ATTR { Rotate<Types>(rope, begin, end); }, rope.cos,
            rope.sin, rope.q.from, rope.q.to, rope.k.from, rope.k.to);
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
