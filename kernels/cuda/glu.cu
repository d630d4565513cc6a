#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/packs.cuh"
#include "kernels/cuda/training.h"

namespace paramd::kernels::cuda {
namespace {

struct Activated {
  float value;
  float slope;
};

__device__ Activated Activate(SigmoidArgument argument, float a) {
  const float cubic = argument.cubic * fminf(a * a, kSaturatedSquare);
  const float u = a * (argument.linear + cubic);
  // Computes both sigmoid(u) and 1 - sigmoid(u), without overflow or cancellation.
  const float e = __expf(-fabsf(u));
  const float larger = __fdividef(1, 1 + e);
  const float smaller = e * larger;
  const float sigmoid = u < 0 ? smaller : larger;
  return {a * sigmoid, a * (smaller * larger) * (argument.linear + 3 * cubic) + sigmoid};
}

// Calls `body(row, column, count)` on this thread's packs.
template <typename Access, typename Body>
__device__ void ForEachPack(const Glu& glu, std::size_t row_packs, const Body& body) {
  for (std::size_t pack = std::size_t{blockIdx.x} * kBlockThreads + threadIdx.x;
       pack < glu.rows * row_packs; pack += std::size_t{gridDim.x} * kBlockThreads) {
    const std::size_t row = pack / row_packs;
    const std::size_t column = (pack - row * row_packs) * Access::kWidth;
    body(row, column, Access::Count(glu.width - column));
  }
}

template <typename Access>
__global__ void __launch_bounds__(kBlockThreads)
    GluKernel(const __grid_constant__ GluForward pass, std::size_t row_packs) {
  const Glu& glu = pass.glu;
  const SigmoidArgument argument = ArgumentOf(glu.activation);
  ForEachPack<Access>(glu, row_packs, [&](std::size_t row, std::size_t column, int count) {
    const uint4 raw_gate = Access::Fetch(RowOf(glu.gate, row), column, count);
    const uint4 raw_up = Access::Fetch(RowOf(glu.up, row), column, count);
    auto y = Access::Unpack(raw_gate, glu.gate.type);
    for (float& value : y.lanes) value = Activate(argument, value).value;
    y = Rounded(y, Access::TypeOf(glu.gate));
    const auto up = Access::Unpack(raw_up, glu.up.type);
#pragma unroll
    for (int i = 0; i < Access::kWidth; ++i) y[i] *= up[i];
    Access::Store(y, RowOf(pass.y, row), column, count);
  });
}

template <typename Access>
__global__ void __launch_bounds__(kBlockThreads)
    GluGradientKernel(const __grid_constant__ GluBackward pass, std::size_t row_packs) {
  const Glu& glu = pass.glu;
  const SigmoidArgument argument = ArgumentOf(glu.activation);
  ForEachPack<Access>(glu, row_packs, [&](std::size_t row, std::size_t column, int count) {
    const uint4 raw_gate = Access::Fetch(RowOf(glu.gate, row), column, count);
    const uint4 raw_up = Access::Fetch(RowOf(glu.up, row), column, count);
    const auto dy = LoadPack<Access>(RowOf(pass.dy, row), column, count);
    const auto gate = Access::Unpack(raw_gate, glu.gate.type);
    const auto up = Access::Unpack(raw_up, glu.up.type);
    typename Access::Pack dgate;
    typename Access::Pack dup;
#pragma unroll
    for (int i = 0; i < Access::kWidth; ++i) {
      const Activated activated = Activate(argument, gate[i]);
      dgate[i] = dy[i] * up[i] * activated.slope;
      dup[i] = dy[i] * activated.value;
    }
    Access::Store(dgate, RowOf(pass.dgate, row), column, count);
    Access::Store(dup, RowOf(pass.dup, row), column, count);
  });
}

template <typename Pass>
cudaError_t LaunchOverPacks(void (*kernel)(Pass, std::size_t), int pack_width, const Pass& pass,
                            Queue queue) {
  const std::size_t row_packs = DivideUp(pass.glu.width, pack_width);
  return Launch(kernel, DivideUp(pass.glu.rows * row_packs, kBlockThreads), queue, pass, row_packs);
}

}  // namespace

cudaError_t Run(const GluForward& pass, Queue queue) {
  const Glu& glu = pass.glu;
  return WithAccess(glu.width, {glu.gate, glu.up, pass.y}, [&](auto access) {
    using Access = decltype(access);
    return LaunchOverPacks(GluKernel<Access>, Access::kWidth, pass, queue);
  });
}

cudaError_t Run(const GluBackward& pass, Queue queue) {
  const Glu& glu = pass.glu;
  return WithAccess(glu.width, {glu.gate, glu.up, pass.dy, pass.dgate, pass.dup}, [&](auto access) {
    using Access = decltype(access);
    return LaunchOverPacks(GluGradientKernel<Access>, Access::kWidth, pass, queue);
  });
}

}  // namespace paramd::kernels::cuda
