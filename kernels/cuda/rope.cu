// A thread takes one pack from each half of a head's rotated part, or one of the rest.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/packs.cuh"
#include "kernels/cuda/training.h"

namespace paramd::kernels::cuda {
namespace {

template <typename Access>
__device__ void RotatePacks(const Rope& rope, Input cos, Input sin, Input from, Output to,
                            unsigned low) {
  const auto half = static_cast<unsigned>(rope.rotated_width / 2);
  const unsigned high = low + half;
  const int count = Access::Count(half - low);
  const uint4 raw[] = {Access::Fetch(from, low, count), Access::Fetch(from, high, count),
                       Access::Fetch(cos, low, count), Access::Fetch(cos, high, count),
                       // Backward applies the transpose.
                       Access::Fetch(sin, rope.backward ? high : low, count),
                       Access::Fetch(sin, rope.backward ? low : high, count)};
  const auto x_low = Access::Unpack(raw[0], from.type);
  const auto x_high = Access::Unpack(raw[1], from.type);
  const auto mix = [&](const auto& own, uint4 raw_cos, const auto& partner, uint4 raw_sin, float sign) {
    auto y = Access::Unpack(raw_cos, cos.type);
    const auto sines = Access::Unpack(raw_sin, sin.type);
#pragma unroll
    for (int i = 0; i < Access::kWidth; ++i) y[i] = own[i] * y[i] + partner[i] * (sign * sines[i]);
    return y;
  };
  const float sign = rope.backward ? -1 : 1;
  Access::Store(mix(x_low, raw[2], x_high, raw[4], -sign), to, low, count);
  Access::Store(mix(x_high, raw[3], x_low, raw[5], sign), to, high, count);
}

template <typename Access>
__global__ void __launch_bounds__(kBlockThreads)
    RopeKernel(const __grid_constant__ Rope rope, unsigned rotated_tasks, unsigned head_tasks) {
  const unsigned token_tasks = static_cast<unsigned>(rope.q.heads + rope.k.heads) * head_tasks;
  for (std::size_t task = std::size_t{blockIdx.x} * kBlockThreads + threadIdx.x;
       task < rope.batch * rope.tokens * token_tasks; task += std::size_t{gridDim.x} * kBlockThreads) {
    const std::size_t position = task / token_tasks;
    const std::size_t batch = position / rope.tokens;
    const std::size_t token = position - batch * rope.tokens;
    const auto in_token = static_cast<unsigned>(task - position * token_tasks);
    const unsigned in_head = in_token % head_tasks;
    std::size_t head = in_token / head_tasks;
    const bool is_key = head >= rope.q.heads;
    if (is_key) head -= rope.q.heads;
    const Rope::Operand& operand = is_key ? rope.k : rope.q;
    const Input from = RowOf(HeadsOf(operand.from, batch, token), head);
    const Output to = RowOf(HeadsOf(operand.to, batch, token), head);
    if (in_head < rotated_tasks) {
      RotatePacks<Access>(rope, HeadsOf(rope.cos, batch, token), HeadsOf(rope.sin, batch, token),
                          from, to, in_head * Access::kWidth);
    } else {
      const std::size_t column = rope.rotated_width + (in_head - rotated_tasks) * Access::kWidth;
      const int count = Access::Count(rope.width - column);
      Access::Store(LoadPack<Access>(from, column, count), to, column, count);
    }
  }
}

}  // namespace

cudaError_t Run(const Rope& pass, Queue queue) {
  const std::size_t heads = pass.q.heads + pass.k.heads;
  if (heads * pass.width > kMaxWidth) return cudaErrorInvalidValue;
  const std::size_t half = pass.rotated_width / 2;
  const auto launch = [&](auto access) {
    using Access = decltype(access);
    const auto rotated = static_cast<unsigned>(DivideUp(half, Access::kWidth));
    const auto rest = static_cast<unsigned>(DivideUp(pass.width - 2 * half, Access::kWidth));
    const std::size_t tasks = pass.batch * pass.tokens * heads * (rotated + rest);
    return Launch(RopeKernel<Access>, DivideUp(tasks, kBlockThreads), queue, pass, rotated,
                  rotated + rest);
  };
  return WithAccess(half | pass.width,
                    {pass.cos, pass.sin, pass.q.from, pass.q.to, pass.k.from, pass.k.to}, launch);
}

}  // namespace paramd::kernels::cuda
