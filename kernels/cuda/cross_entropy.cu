// In the forward pass each block takes one row and reads it once, while each thread keeps a running
// maximum and sum.
#include <climits>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/packs.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/training.h"

namespace paramd::kernels::cuda {
namespace {

constexpr int kTilePacks = 4;           // Packs for each thread.
constexpr int kResidentLossBlocks = 4;  // Blocks on each multiprocessor.

template <typename Access>
constexpr unsigned kTileClasses = kTilePacks * kBlockThreads * Access::kWidth;

// Calls `use(logits, column, count)` on this thread's packs of the tile that starts at `first`.
template <typename Access, typename Use>
__device__ void ForEachPackInTile(Input row, unsigned first, unsigned classes, const Use& use) {
  const auto column_of = [&](int pack) {
    return first + (pack * kBlockThreads + threadIdx.x) * Access::kWidth;
  };
  uint4 raw[kTilePacks];
#pragma unroll
  for (int pack = 0; pack < kTilePacks; ++pack) {
    const unsigned column = column_of(pack);
    if (column < classes) raw[pack] = Access::Fetch(row, column, Access::Count(classes - column));
  }
#pragma unroll
  for (int pack = 0; pack < kTilePacks; ++pack) {
    const unsigned column = column_of(pack);
    if (column < classes) {
      use(Access::Unpack(raw[pack], row.type), column, Access::Count(classes - column));
    }
  }
}

__device__ float Capped(float logit, float softcap) {
  return softcap * tanhf(logit * (1 / softcap));
}

__device__ float ClassWeight(const CrossEntropy& loss, std::size_t index) {
  return loss.class_weights == nullptr ? 1 : __ldca(loss.class_weights + index);
}

// One thread's part of a row.
struct RunningSums {
  template <int kWidth>
  __device__ void Add(const CrossEntropyForward& pass, Floats<kWidth> z, unsigned column,
                      int count) {
    const CrossEntropy& loss = pass.loss;
    if (loss.softcap != 0) {
      for (float& value : z.lanes) value = Capped(value, loss.softcap);
    }
    float top = sums.max;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) top = i < count ? fmaxf(top, z[i]) : top;
    if (pass.predictions != nullptr && top > sums.max) {
#pragma unroll
      for (int i = kWidth - 1; i >= 0; --i) best = z[i] == top ? column + i : best;
    }
    sums.exponentials *= __expf(sums.max - top);
    sums.max = top;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums.exponentials += i < count ? __expf(z[i] - sums.max) : 0;
    if (loss.label_smoothing == 0) return;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float weight = i < count ? ClassWeight(loss, column + i) : 0;
      sums.weighted_logits += weight * z[i];
      sums.weights += weight;
    }
  }

  LogitSums sums;
  unsigned best = 0;
};

template <typename Access>
__global__ void __launch_bounds__(kBlockThreads, kResidentLossBlocks)
    LossKernel(const __grid_constant__ CrossEntropyForward pass) {
  const CrossEntropy& loss = pass.loss;
  const auto classes = static_cast<unsigned>(loss.classes);
  const bool leads = threadIdx.x == 0;
  for (std::size_t row = blockIdx.x; row < loss.rows; row += gridDim.x) {
    const std::int64_t label = __ldca(loss.labels + row);
    if (!HasClass(loss, label)) {
      if (leads) __stwb(pass.losses + row, WithoutClass(loss, label));
      if (leads && pass.predictions != nullptr) __stwb(pass.predictions + row, std::int64_t{-1});
      continue;
    }
    const Input logits = RowOf(loss.logits, row);
    RunningSums own;
    for (unsigned first = 0; first < classes; first += kTileClasses<Access>) {
      ForEachPackInTile<Access>(logits, first, classes, [&](auto z, unsigned column, int count) {
        const unsigned ahead = column + kTileClasses<Access>;
        if (ahead < classes) Prefetch<Access>(logits, ahead);
        own.Add(pass, z, column, count);
      });
    }

    LogitSums sums;
    sums.max =
        ReduceInTeam(own.sums.max, kBlockThreads, [](float a, float b) { return fmaxf(a, b); });
    sums.exponentials = SumInTeam(own.sums.exponentials * expf(own.sums.max - sums.max));
    if (loss.label_smoothing != 0) {
      sums.weighted_logits = SumInTeam(own.sums.weighted_logits);
      sums.weights = SumInTeam(own.sums.weights);
    }
    if (pass.predictions != nullptr) {
      const unsigned best =
          ReduceInTeam(own.sums.max == sums.max ? own.best : UINT_MAX, kBlockThreads,
                       [](unsigned a, unsigned b) { return a < b ? a : b; });
      if (leads) __stwb(pass.predictions + row, std::int64_t{best});
    }
    if (!leads) continue;
    float label_logit = LoadOne(logits, label);
    if (loss.softcap != 0) label_logit = Capped(label_logit, loss.softcap);
    const RowLoss result = LossOf(loss, sums, label_logit, ClassWeight(loss, label));
    __stwb(pass.losses + row, result.loss);
    __stwb(pass.statistics + row * kStatisticsPerRow, sums.max);
    __stwb(pass.statistics + row * kStatisticsPerRow + 1, result.softmax_factor);
  }
}

template <typename Access>
__device__ void FillTile(float value, Output row, unsigned first, unsigned classes) {
  typename Access::Pack pack;
  for (float& lane : pack.lanes) lane = value;
  for (unsigned column = first + threadIdx.x * Access::kWidth;
       column < classes && column < first + kTileClasses<Access>;
       column += kBlockThreads * Access::kWidth) {
    Access::Store(pack, row, column, Access::Count(classes - column));
  }
}

template <typename Access>
__global__ void __launch_bounds__(kBlockThreads, kResidentLossBlocks)
    LossGradientKernel(const __grid_constant__ CrossEntropyBackward pass, unsigned row_tiles) {
  const CrossEntropy& loss = pass.loss;
  const auto classes = static_cast<unsigned>(loss.classes);
  for (std::size_t tile = blockIdx.x; tile < loss.rows * row_tiles; tile += gridDim.x) {
    const std::size_t row = tile / row_tiles;
    const unsigned first = static_cast<unsigned>(tile - row * row_tiles) * kTileClasses<Access>;
    const std::int64_t label = __ldca(loss.labels + row);
    const Output dlogits = RowOf(pass.dlogits, row);
    if (!HasClass(loss, label)) {
      FillTile<Access>(WithoutClass(loss, label), dlogits, first, classes);
      continue;
    }
    const float max = __ldca(pass.statistics + row * kStatisticsPerRow);
    const GradientTerms terms =
        TermsOf(loss, __ldca(pass.statistics + row * kStatisticsPerRow + 1),
                ClassWeight(loss, label), __ldca(pass.dlosses + row * pass.dlosses_stride));
    const auto store_gradient = [&](auto z, unsigned column, int count) {
      if (loss.softcap != 0) {
        for (float& value : z.lanes) value = Capped(value, loss.softcap);
      }
      typename Access::Pack dz;
#pragma unroll
      for (int i = 0; i < Access::kWidth; ++i) {
        const float of_label = column + i == static_cast<unsigned>(label) ? terms.label : 0;
        dz[i] = terms.softmax * __expf(z[i] - max) - of_label;
      }
      if (loss.label_smoothing != 0) {
#pragma unroll
        for (int i = 0; i < Access::kWidth; ++i) {
          if (i < count) dz[i] -= terms.smoothing * ClassWeight(loss, column + i);
        }
      }
      if (loss.softcap != 0) {
#pragma unroll
        for (int i = 0; i < Access::kWidth; ++i) {
          const float tanh = z[i] * (1 / loss.softcap);
          dz[i] *= 1 - tanh * tanh;
        }
      }
      Access::Store(dz, dlogits, column, count);
    };
    ForEachPackInTile<Access>(RowOf(loss.logits, row), first, classes, store_gradient);
  }
}

}  // namespace

cudaError_t Run(const CrossEntropyForward& pass, Queue queue) {
  const CrossEntropy& loss = pass.loss;
  if (loss.classes > kMaxWidth) return cudaErrorInvalidValue;
  return WithAccess(loss.classes, {loss.logits}, [&](auto access) {
    return Launch(LossKernel<decltype(access)>, loss.rows, queue, pass);
  });
}

cudaError_t Run(const CrossEntropyBackward& pass, Queue queue) {
  const CrossEntropy& loss = pass.loss;
  if (loss.classes > kMaxWidth) return cudaErrorInvalidValue;
  return WithAccess(loss.classes, {loss.logits, pass.dlogits}, [&](auto access) {
    using Access = decltype(access);
    const auto row_tiles = static_cast<unsigned>(DivideUp(loss.classes, kTileClasses<Access>));
    return Launch(LossGradientKernel<Access>, loss.rows * row_tiles, queue, pass, row_tiles);
  });
}

}  // namespace paramd::kernels::cuda
