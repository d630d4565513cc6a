// A team of threads holds a row in its registers, so that memory is read once. A row that is too
// wide for a whole block's registers is cut into slabs, and read again for each pass.
#include <algorithm>
#include <type_traits>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/packs.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/training.h"

namespace paramd::kernels::cuda {
namespace {

// One thread's packs of one row.
template <typename Access, int kPacks>
class RowShare {
 public:
  // A team past the last row has nothing to do, but still joins the block's barriers.
  __device__ RowShare(const Norm& norm, std::size_t row, unsigned team_size)
      : width_(row < norm.rows ? static_cast<unsigned>(norm.width) : 0),
        first_((threadIdx.x & (team_size - 1)) * Access::kWidth),
        step_(team_size * Access::kWidth) {}

  __device__ bool has_slabs() const { return width_ > kPacks * step_; }
  __device__ bool leads() const { return first_ == 0 && width_ > 0; }

  // Calls `use(pack, column, count)` on each pack, after `fetch` unless the registers already hold
  // it.
  template <typename Fetch, typename Use>
  __device__ void Pass(const Fetch& fetch, const Use& use) {
    for (unsigned slab = first_; slab < width_; slab += kPacks * step_) {
      if (!fetched_) InSlab(slab, fetch);
      InSlab(slab, use);
    }
    fetched_ = !has_slabs();
  }

 private:
  template <typename Body>
  __device__ void InSlab(unsigned slab, const Body& body) const {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const unsigned column = slab + pack * step_;
      if (column < width_) body(pack, column, Access::Count(width_ - column));
    }
  }

  unsigned width_;
  unsigned first_;
  unsigned step_;
  bool fetched_ = false;
};

template <typename Access>
__device__ typename Access::Pack Gain(const Norm& norm, unsigned column, int count) {
  typename Access::Pack gain{};
  if (norm.weight.data != nullptr) gain = LoadPack<Access>(norm.weight, column, count);
  const float offset = norm.weight.data == nullptr || norm.form == Norm::Form::kGemma ? 1 : 0;
#pragma unroll
  for (int i = 0; i < Access::kWidth; ++i) gain[i] += offset;
  return gain;
}

// Return how many blocks fit in one multiprocessor's registers.
constexpr int ResidentForward(int packs, bool centred) { return packs > 2 ? 4 : centred ? 5 : 6; }
constexpr int ResidentBackward(int packs, bool centred) { return packs > 2 ? 2 : centred ? 3 : 4; }

template <typename Access, bool kCentred, int kPacks>
__global__ void __launch_bounds__(kBlockThreads, ResidentForward(kPacks, kCentred))
    NormKernel(const __grid_constant__ NormForward pass, unsigned team_size) {
  const Norm& norm = pass.norm;
  const auto width = static_cast<float>(norm.width);
  const std::size_t teams = kBlockThreads / team_size;
  for (std::size_t first = blockIdx.x * teams; first < norm.rows; first += gridDim.x * teams) {
    const std::size_t row = first + threadIdx.x / team_size;
    const Input x = RowOf(norm.x, row);
    RowShare<Access, kPacks> share(norm, row, team_size);
    uint4 raw[kPacks];
    const auto fetch = [&](int pack, unsigned column, int count) {
      raw[pack] = Access::Fetch(x, column, count);
    };

    float mean = 0;
    if constexpr (kCentred) {
      share.Pass(fetch, [&](int pack, unsigned /*column*/, int /*count*/) {
        for (const float value : Access::Unpack(raw[pack], x.type).lanes) mean += value;
      });
      mean = SumInTeam(mean, team_size) / width;
    }
    float squares = 0;
    share.Pass(fetch, [&](int pack, unsigned /*column*/, int count) {
      const auto values = Access::Unpack(raw[pack], x.type);
#pragma unroll
      for (int i = 0; i < Access::kWidth; ++i) {
        if (i < count) squares += (values[i] - mean) * (values[i] - mean);
      }
    });
    const float scale = 1 / sqrtf(SumInTeam(squares, team_size) / width + pass.eps);
    if (share.leads()) {
      __stwb(pass.statistics + row * kStatisticsPerRow, mean);
      __stwb(pass.statistics + row * kStatisticsPerRow + 1, scale);
    }
    share.Pass(fetch, [&](int pack, unsigned column, int count) {
      const auto gain = Gain<Access>(norm, column, count);
      typename Access::Pack bias{};
      if (kCentred && pass.bias.data != nullptr) bias = LoadPack<Access>(pass.bias, column, count);
      auto y = Access::Unpack(raw[pack], x.type);
      for (float& value : y.lanes) value = (value - mean) * scale;
      if (!kCentred && norm.form == Norm::Form::kLlama) y = Rounded(y, Access::TypeOf(x));
#pragma unroll
      for (int i = 0; i < Access::kWidth; ++i) {
        y[i] = kCentred ? y[i] * gain[i] + bias[i] : y[i] * gain[i];
      }
      Access::Store(y, RowOf(pass.y, row), column, count);
    });
  }
}

// One thread's sums over its rows, toward the gradient of a parameter. The whole block's sums are
// written to `block`.
template <int kWidth, int kPacks>
class ColumnSums {
 public:
  __device__ explicit ColumnSums(float* block) : block_(block) {}

  __device__ Floats<kWidth>& operator[](int pack) { return sums_[pack]; }

  // Moves one pack's sums to memory. A row in slabs needs this, since its next slab reuses the
  // registers.
  __device__ void Spill(int pack, unsigned column, int count, bool is_first_row) {
    if (block_ == nullptr) return;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      float* const sum = block_ + column + i;
      if (i < count) __stwb(sum, sums_[pack][i] + (is_first_row ? 0 : __ldca(sum)));
    }
    sums_[pack] = {};
  }

  // Adds up the teams' sums, for rows without slabs. Every thread must call it.
  __device__ void Finish(std::size_t width, unsigned team_size) {
    if (block_ == nullptr) return;
    __shared__ float of_threads[kBlockThreads * kWidth];
    const unsigned step = team_size * kWidth;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) of_threads[threadIdx.x * kWidth + i] = sums_[pack][i];
      __syncthreads();
      for (unsigned i = threadIdx.x; i < step && pack * step + i < width; i += kBlockThreads) {
        float sum = 0;
        for (unsigned at = i; at < kBlockThreads * kWidth; at += step) sum += of_threads[at];
        __stwb(block_ + pack * step + i, sum);
      }
      __syncthreads();
    }
  }

 private:
  float* block_;
  Floats<kWidth> sums_[kPacks] = {};
};

// Each block has its own row of `sums`.
template <typename Access, bool kCentred, int kPacks>
__global__ void __launch_bounds__(kBlockThreads, ResidentBackward(kPacks, kCentred))
    NormGradientKernel(const __grid_constant__ NormBackward pass, unsigned team_size,
                       ParameterSums sums) {
  const Norm& norm = pass.norm;
  const auto width = static_cast<float>(norm.width);
  const std::size_t teams = kBlockThreads / team_size;
  const auto of_block = [&](float* all) {
    return all == nullptr ? nullptr : all + blockIdx.x * norm.width;
  };
  ColumnSums<Access::kWidth, kPacks> dweight(of_block(sums.weight));
  ColumnSums<Access::kWidth, kPacks> dbias(of_block(sums.bias));

  for (std::size_t first = blockIdx.x * teams; first < norm.rows; first += gridDim.x * teams) {
    const std::size_t row = first + threadIdx.x / team_size;
    RowShare<Access, kPacks> share(norm, row, team_size);
    const float* const statistics =
        pass.statistics + (row < norm.rows ? row : first) * kStatisticsPerRow;
    const float mean = kCentred ? __ldca(statistics) : 0;
    const float scale = __ldca(statistics + 1);
    uint4 raw_x[kPacks];
    uint4 raw_dy[kPacks];
    const auto fetch = [&](int pack, unsigned column, int count) {
      raw_x[pack] = Access::Fetch(RowOf(norm.x, row), column, count);
      raw_dy[pack] = Access::Fetch(RowOf(pass.dy, row), column, count);
      // Prefetches the next row while this one is summed and its threads wait for each other.
      if (const std::size_t next = row + gridDim.x * teams; next < norm.rows) {
        Prefetch<Access>(norm.x, next * norm.x.stride + column);
        Prefetch<Access>(pass.dy, next * pass.dy.stride + column);
      }
    };

    float shift = 0;
    float along = 0;
    share.Pass(fetch, [&](int pack, unsigned column, int count) {
      const auto gain = Gain<Access>(norm, column, count);
      const auto x = Access::Unpack(raw_x[pack], norm.x.type);
      const auto dy = Access::Unpack(raw_dy[pack], pass.dy.type);
#pragma unroll
      for (int i = 0; i < Access::kWidth; ++i) {
        const float normal = (x[i] - mean) * scale;
        shift += dy[i] * gain[i];
        along += dy[i] * gain[i] * normal;
        dweight[pack][i] += dy[i] * normal;
        if constexpr (kCentred) dbias[pack][i] += dy[i];
      }
      if (!share.has_slabs()) return;
      dweight.Spill(pack, column, count, first == blockIdx.x);
      if constexpr (kCentred) dbias.Spill(pack, column, count, first == blockIdx.x);
    });
    shift = kCentred ? SumInTeam(shift, team_size) / width : 0;
    along = SumInTeam(along, team_size) / width;
    share.Pass(fetch, [&](int pack, unsigned column, int count) {
      const auto gain = Gain<Access>(norm, column, count);
      const auto x = Access::Unpack(raw_x[pack], norm.x.type);
      auto dx = Access::Unpack(raw_dy[pack], pass.dy.type);
#pragma unroll
      for (int i = 0; i < Access::kWidth; ++i) {
        dx[i] = scale * (dx[i] * gain[i] - shift - (x[i] - mean) * scale * along);
      }
      Access::Store(dx, RowOf(pass.dx, row), column, count);
    });
  }

  if (RowShare<Access, kPacks>(norm, 0, team_size).has_slabs()) return;
  dweight.Finish(norm.width, team_size);
  if constexpr (kCentred) dbias.Finish(norm.width, team_size);
}

// Columns for each block, which make one memory sector of each row.
constexpr unsigned kTotalColumns = 8;
constexpr unsigned kTotalRows = kBlockThreads / kTotalColumns;
// Loads in flight for each thread. On current GPUs that covers all its rows.
constexpr unsigned kTotalLoads = 18;

__global__ void __launch_bounds__(kBlockThreads)
    ColumnTotalKernel(const float* sums, std::size_t rows, std::size_t width, Output total) {
  for (std::size_t first = std::size_t{blockIdx.x} * kTotalColumns; first < width;
       first += std::size_t{gridDim.x} * kTotalColumns) {
    __shared__ float of_threads[kBlockThreads];
    const std::size_t column = first + threadIdx.x % kTotalColumns;
    float sum = 0;
    for (std::size_t row = threadIdx.x / kTotalColumns; row < rows && column < width;
         row += kTotalLoads * kTotalRows) {
      float terms[kTotalLoads];
#pragma unroll
      for (unsigned i = 0; i < kTotalLoads; ++i) {
        const std::size_t from = row + i * kTotalRows;
        terms[i] = from < rows ? __ldca(sums + from * width + column) : 0;
      }
      for (const float term : terms) sum += term;
    }
    of_threads[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < kTotalColumns && column < width) {
      for (unsigned i = kTotalColumns; i < kBlockThreads; i += kTotalColumns) {
        sum += of_threads[threadIdx.x + i];
      }
      StoreOne(sum, total, column);
    }
    __syncthreads();
  }
}

// Returns the smallest team whose registers hold a row, or a whole block if none does.
unsigned TeamSize(std::size_t width, std::size_t per_thread) {
  unsigned size = 1;
  while (size < kBlockThreads && size * per_thread < width) size *= 2;
  return size;
}

template <typename Access, bool kCentred, int kPacks>
cudaError_t LaunchGradient(const NormBackward& pass, Queue queue) {
  constexpr int kResident = ResidentBackward(kPacks, kCentred);
  const Norm& norm = pass.norm;
  const unsigned team_size = TeamSize(norm.width, kPacks * Access::kWidth);
  const std::size_t blocks = std::min<std::size_t>(DivideUp(norm.rows, kBlockThreads / team_size),
                                                   kResident * queue.multiprocessors);
  const ParameterSums sums = SumsIn(pass, blocks);
  cudaError_t error =
      Launch(NormGradientKernel<Access, kCentred, kPacks>, blocks, queue, pass, team_size, sums);
  const auto total = [&](const float* of_blocks, Output gradient) {
    if (error != cudaSuccess || gradient.data == nullptr) return;
    error = Launch(ColumnTotalKernel, DivideUp(norm.width, kTotalColumns), queue, of_blocks, blocks,
                   norm.width, gradient);
  };
  total(sums.weight, pass.dweight);
  total(sums.bias, pass.dbias);
  return error;
}

// Returns `launch(access, centred, packs)`. The arguments' types give the kernels' template
// parameters.
template <typename Launcher>
cudaError_t WithVariant(const Norm& norm, std::initializer_list<ArrayLayout> arrays,
                        const Launcher& launch) {
  if (norm.width > kMaxWidth) return cudaErrorInvalidValue;
  return WithAccess(norm.width, arrays, [&](auto access) {
    const auto with_packs = [&](auto centred) {
      const bool fits_two = norm.width <= 2 * kBlockThreads * decltype(access)::kWidth;
      return fits_two ? launch(access, centred, std::integral_constant<int, 2>())
                      : launch(access, centred, std::integral_constant<int, 4>());
    };
    return norm.form == Norm::Form::kLayer ? with_packs(std::true_type())
                                           : with_packs(std::false_type());
  });
}

}  // namespace

std::size_t NormWorkspace(std::size_t rows, std::size_t width, Queue queue) {
  const std::size_t most_blocks = ResidentBackward(2, false) * queue.multiprocessors;
  return std::min(rows, most_blocks) * width;
}

cudaError_t Run(const NormForward& pass, Queue queue) {
  const auto launch = [&](auto access, auto centred, auto packs) {
    using Access = decltype(access);
    const unsigned team_size = TeamSize(pass.norm.width, packs * Access::kWidth);
    return Launch(NormKernel<Access, decltype(centred)::value, decltype(packs)::value>,
                  DivideUp(pass.norm.rows, kBlockThreads / team_size), queue, pass, team_size);
  };
  return WithVariant(pass.norm, {pass.norm.x, pass.norm.weight, pass.bias, pass.y}, launch);
}

cudaError_t Run(const NormBackward& pass, Queue queue) {
  const auto launch = [&](auto access, auto centred, auto packs) {
    return LaunchGradient<decltype(access), decltype(centred)::value, decltype(packs)::value>(
        pass, queue);
  };
  return WithVariant(pass.norm, {pass.norm.x, pass.norm.weight, pass.dy, pass.dx}, launch);
}

}  // namespace paramd::kernels::cuda
