// A thread takes the same columns of a few heads of one token, so that it loads their cos and sin
// once. It takes either one pack from each half of the rotated part, or one pack of the unrotated
// part.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/packs.cuh"
#include "kernels/cuda/training.h"

namespace paramd::kernels::cuda {
namespace {

constexpr unsigned kTaskHeads = 2;
constexpr int kResidentRopeBlocks = 4;  // Blocks on each multiprocessor.

// How a token's work is cut into tasks. Each group of heads has `rotated` tasks for the rotated
// part, followed by tasks that copy the rest.
struct Tasks {
  unsigned rotated;
  unsigned per_group;
  unsigned q_groups;
  unsigned per_token;
};

template <typename Access>
__device__ void Rotate(const Rope& rope, Input cos, Input sin, Input from, Output to,
                       unsigned heads, unsigned low) {
  const auto half = static_cast<unsigned>(rope.rotated_width / 2);
  const unsigned high = low + half;
  const int count = Access::Count(half - low);
  uint4 raw_low[kTaskHeads];
  uint4 raw_high[kTaskHeads];
#pragma unroll
  for (unsigned head = 0; head < kTaskHeads; ++head) {
    if (head >= heads) continue;
    raw_low[head] = Access::Fetch(from, head * from.stride + low, count);
    raw_high[head] = Access::Fetch(from, head * from.stride + high, count);
  }
  // Backward applies the transpose.
  const uint4 tables[] = {
      Access::Fetch(cos, low, count), Access::Fetch(sin, rope.backward ? high : low, count),
      Access::Fetch(cos, high, count), Access::Fetch(sin, rope.backward ? low : high, count)};
  const auto mix = [&](const uint4* own, const uint4* partner, const uint4* table, float sign,
                       unsigned column) {
    const auto cosines = Access::Unpack(table[0], cos.type);
    auto sines = Access::Unpack(table[1], sin.type);
    for (float& value : sines.lanes) value *= sign;
#pragma unroll
    for (unsigned head = 0; head < kTaskHeads; ++head) {
      if (head >= heads) continue;
      auto y = Access::Unpack(own[head], from.type);
      const auto other = Access::Unpack(partner[head], from.type);
#pragma unroll
      for (int i = 0; i < Access::kWidth; ++i) y[i] = y[i] * cosines[i] + other[i] * sines[i];
      Access::Store(y, to, head * to.stride + column, count);
    }
  };
  const float sign = rope.backward ? -1 : 1;
  mix(raw_low, raw_high, tables, -sign, low);
  mix(raw_high, raw_low, tables + 2, sign, high);
}

template <typename Access>
__global__ void __launch_bounds__(kBlockThreads, kResidentRopeBlocks)
    RopeKernel(const __grid_constant__ Rope rope, Tasks tasks) {
  for (std::size_t task = std::size_t{blockIdx.x} * kBlockThreads + threadIdx.x;
       task < rope.batch * rope.tokens * tasks.per_token;
       task += std::size_t{gridDim.x} * kBlockThreads) {
    const std::size_t position = task / tasks.per_token;
    const std::size_t batch = position / rope.tokens;
    const std::size_t token = position - batch * rope.tokens;
    const auto in_token = static_cast<unsigned>(task - position * tasks.per_token);
    const unsigned in_group = in_token % tasks.per_group;
    const unsigned group = in_token / tasks.per_group;
    const bool is_key = group >= tasks.q_groups;
    const Rope::Operand& operand = is_key ? rope.k : rope.q;
    const unsigned first_head = (is_key ? group - tasks.q_groups : group) * kTaskHeads;
    const auto heads = static_cast<unsigned>(operand.heads) - first_head;
    const Input from = HeadsOf(operand.from, batch, token, first_head);
    const Output to = HeadsOf(operand.to, batch, token, first_head);
    if (in_group < tasks.rotated) {
      Rotate<Access>(rope, HeadsOf(rope.cos, batch, token), HeadsOf(rope.sin, batch, token), from,
                     to, heads, in_group * Access::kWidth);
      continue;
    }
    const std::size_t column = rope.rotated_width + (in_group - tasks.rotated) * Access::kWidth;
    const int count = Access::Count(rope.width - column);
    for (unsigned head = 0; head < heads && head < kTaskHeads; ++head) {
      Access::Store(LoadPack<Access>(RowOf(from, head), column, count), RowOf(to, head), column,
                    count);
    }
  }
}

}  // namespace

cudaError_t Run(const Rope& pass, Queue queue) {
  if ((pass.q.heads + pass.k.heads) * pass.width > kMaxWidth) return cudaErrorInvalidValue;
  const std::size_t half = pass.rotated_width / 2;
  const auto parts = [](std::size_t count, std::size_t part) {
    return static_cast<unsigned>(DivideUp(count, part));
  };
  const auto launch = [&](auto access) {
    using Access = decltype(access);
    Tasks tasks{};
    tasks.rotated = parts(half, Access::kWidth);
    tasks.per_group = tasks.rotated + parts(pass.width - 2 * half, Access::kWidth);
    tasks.q_groups = parts(pass.q.heads, kTaskHeads);
    tasks.per_token = (tasks.q_groups + parts(pass.k.heads, kTaskHeads)) * tasks.per_group;
    return Launch(RopeKernel<Access>,
                  DivideUp(pass.batch * pass.tokens * tasks.per_token, kBlockThreads), queue, pass,
                  tasks);
  };
  return WithAccess(half | pass.width,
                    {pass.cos, pass.sin, pass.q.from, pass.q.to, pass.k.from, pass.k.to}, launch);
}

}  // namespace paramd::kernels::cuda
