// reference/optimizer.cc has the formulas. This file is built without fused multiply-adds, so that
// the results match exactly.
#include <cmath>

#include "kernels/cuda/addition.h"
#include "kernels/cuda/batch.cuh"
#include "kernels/cuda/floats.cuh"
#include "kernels/cuda/optimizer.h"
#include "kernels/cuda/reduce.cuh"

namespace paramd::kernels::cuda {
namespace {

struct ConvertWork {
  __device__ static bool IsVectorized(const ConvertSegment& segment) {
    return IsAligned(segment.from, segment.from_type) && IsAligned(segment.to, segment.to_type);
  }

  template <int Width>
  __device__ void Run(const ConvertSegment& segment, std::size_t i) const {
    Store(Load<Width>(segment.from, segment.from_type, i), segment.to, segment.to_type, i);
  }
};

// The loops have a fixed length, so that the arrays stay in registers.
struct AdditionWork {
  __device__ static bool IsVectorized(const Addition& addition) {
    bool is_aligned = IsAligned(addition.sum);
#pragma unroll
    for (int k = 0; k < Addition::kMostTerms; ++k) {
      if (k < addition.terms) is_aligned &= IsAligned(addition.gradients[k], addition.types[k]);
    }
    return is_aligned;
  }

  template <int Width>
  __device__ void Run(const Addition& addition, std::size_t i) const {
    Floats<Width> sum = Load<Width>(addition.gradients[0], addition.types[0], i);
    const auto add = [&](const Floats<Width>& term) {
      for (int lane = 0; lane < Width; ++lane) sum[lane] += term[lane];
    };
    if (!addition.first) add(Load<Width>(addition.sum, i));
#pragma unroll
    for (int k = 1; k < Addition::kMostTerms; ++k) {
      if (k < addition.terms) add(Load<Width>(addition.gradients[k], addition.types[k], i));
    }
    Store(sum, addition.sum, i);
  }
};

__device__ float Flushed(float moment, const UpdateRule& rule) {
  return fabsf(moment) < rule.least_moment ? 0 : moment;
}

__device__ void UpdateElement(const UpdateRule& rule, float gradient, float& w, float& first_moment,
                              float& second_moment) {
  float g = gradient * rule.gradient_scale;
  if (rule.l2_decay != 0) g += rule.l2_decay * w;

  float direction = g;
  if (rule.kind == UpdateRule::Kind::kAdam) {
    const float m = rule.beta1 * first_moment + rule.one_minus_beta1 * g;
    const float v = rule.beta2 * second_moment + rule.one_minus_beta2 * g * g;
    first_moment = Flushed(m, rule);
    second_moment = Flushed(v, rule);
    direction = m / (sqrtf(v) * rule.inverse_sqrt_bias2 + rule.eps);
  } else if (rule.kind == UpdateRule::Kind::kLion) {
    const float blend = rule.beta1 * first_moment + rule.one_minus_beta1 * g;
    first_moment = rule.beta2 * first_moment + rule.one_minus_beta2 * g;
    direction = fabsf(blend) > 0 ? copysignf(1, blend) : blend;
  } else if (rule.kind == UpdateRule::Kind::kAdagrad) {
    first_moment += g * g;
    direction = g / (sqrtf(first_moment) + rule.eps);
  } else if (rule.kind != UpdateRule::Kind::kSgd) {
    const float b = rule.beta1 * first_moment + g;
    first_moment = Flushed(b, rule);
    direction = rule.kind == UpdateRule::Kind::kSgdNesterov ? g + rule.beta1 * b : b;
  }
  w = w * rule.weight_keep - rule.step_size * direction;
}

__device__ bool HasFirstMoment(const UpdateSegment& segment) {
  return segment.rule.kind != UpdateRule::Kind::kSgd;
}

__device__ bool HasSecondMoment(const UpdateSegment& segment) {
  return segment.rule.kind == UpdateRule::Kind::kAdam;
}

// What an update changes of a few consecutive elements, and so what the journal saves.
template <int Width>
struct State {
  Floats<Width> master;
  Floats<Width> first;
  Floats<Width> second;
};

template <int Width>
__device__ State<Width> LoadState(const UpdateSegment& segment, std::size_t i) {
  return {Load<Width>(segment.master, i),
          HasFirstMoment(segment) ? Load<Width>(segment.first_moment, i) : Floats<Width>{},
          HasSecondMoment(segment) ? Load<Width>(segment.second_moment, i) : Floats<Width>{}};
}

template <int Width>
__device__ void StoreState(const State<Width>& state, const UpdateSegment& segment, std::size_t i) {
  Store(state.master, segment.master, i);
  if (HasFirstMoment(segment)) Store(state.first, segment.first_moment, i);
  if (HasSecondMoment(segment)) Store(state.second, segment.second_moment, i);
}

// A lane is overwritten for every tile, so its stores are not streamed but stay in the L2 cache.
template <int Width>
__device__ void SaveState(const State<Width>& state, const UpdateSegment& segment, float* lane,
                          std::size_t i) {
  const auto save = [&](const Floats<Width>& values, std::size_t array) {
    float* const to = lane + array * kTileElements + i % kTileElements;
    if constexpr (Width == 1) {
      __stwb(to, values[0]);
    } else {
      __stwb(reinterpret_cast<float4*>(to), float4{values[0], values[1], values[2], values[3]});
    }
  };
  save(state.master, 0);
  if (HasFirstMoment(segment)) save(state.first, 1);
  if (HasSecondMoment(segment)) save(state.second, 2);
}

__device__ State<1> SavedState(const float* lane, std::size_t i) {
  const float* const saved = lane + i % kTileElements;
  return {Load<1>(saved, 0), Load<1>(saved, kTileElements), Load<1>(saved, 2 * kTileElements)};
}

template <int Width>
__device__ void UpdateState(State<Width> state, Floats<Width> gradient,
                            const UpdateSegment& segment, std::size_t i) {
  for (int k = 0; k < Width; ++k) {
    UpdateElement(segment.rule, gradient[k], state.master[k], state.first[k], state.second[k]);
  }
  StoreState(state, segment, i);
  if (segment.weight_type != FloatType::kF32) {
    Store(state.master, segment.weight, segment.weight_type, i);
  }
}

// Sets a mark after all of the block's earlier stores, and before all later ones. The barriers
// extend one thread's fences to the block. The fences are the system's, since a tile may lie in
// pinned host memory while its mark and its lane lie on the GPU.
__device__ void SetMark(TileMark* mark, TileMark value) {
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence_system();
    __stwt(mark, value);
    __threadfence_system();
  }
  __syncthreads();
}

__device__ bool IsVectorized(const UpdateSegment& segment) {
  return IsAligned(segment.gradient) && IsAligned(segment.master) &&
         IsAligned(segment.first_moment) && IsAligned(segment.second_moment) &&
         IsAligned(segment.weight, segment.weight_type);
}

// The tile stays in registers while it is marked, so it is read only once, with all of its loads in
// flight together.
__device__ void UpdateWholeTile(const UpdateSegment& segment, std::size_t begin, float* lane,
                                TileMark* mark) {
  constexpr std::size_t kStride = std::size_t{kBlockThreads} * kVectorWidth;
  constexpr std::size_t kVectors = kTileElements / kStride;
  static_assert(kVectors * kStride == kTileElements);
  const std::size_t first = begin + std::size_t{threadIdx.x} * kVectorWidth;
  State<kVectorWidth> states[kVectors];
  Floats<kVectorWidth> gradients[kVectors];
#pragma unroll
  for (std::size_t v = 0; v < kVectors; ++v) {
    states[v] = LoadState<kVectorWidth>(segment, first + v * kStride);
    gradients[v] = Load<kVectorWidth>(segment.gradient, first + v * kStride);
  }
#pragma unroll
  for (std::size_t v = 0; v < kVectors; ++v)
    SaveState(states[v], segment, lane, first + v * kStride);
  SetMark(mark, blockIdx.x + 1);
#pragma unroll
  for (std::size_t v = 0; v < kVectors; ++v) {
    UpdateState(states[v], gradients[v], segment, first + v * kStride);
  }
}

__device__ void UpdateRaggedTile(const UpdateSegment& segment, std::size_t begin, std::size_t end,
                                 float* lane, TileMark* mark) {
  for (std::size_t i = begin + threadIdx.x; i < end; i += kBlockThreads) {
    SaveState(LoadState<1>(segment, i), segment, lane, i);
  }
  SetMark(mark, blockIdx.x + 1);
  for (std::size_t i = begin + threadIdx.x; i < end; i += kBlockThreads) {
    UpdateState(LoadState<1>(segment, i), Load<1>(segment.gradient, i), segment, i);
  }
}

// A block's tile fills so many registers that no more blocks than this fit on a multiprocessor.
constexpr int kUpdateBlocksPerMultiprocessor = 2;

// Each block has the lane of its own number.
__global__ void __launch_bounds__(kBlockThreads, kUpdateBlocksPerMultiprocessor)
    UpdateKernel(const __grid_constant__ Batch<UpdateSegment> batch, Journal journal) {
  float* const lane = journal.lanes + blockIdx.x * kLaneFloats;
  ForEachTile(batch, [&](const UpdateSegment& segment, std::size_t begin, std::size_t end) {
    TileMark* const mark = segment.marks + begin / kTileElements;
    if (__ldcs(mark) == kTileUpdated) return;
    if (end - begin == kTileElements && IsVectorized(segment) && IsAligned(lane)) {
      UpdateWholeTile(segment, begin, lane, mark);
    } else {
      UpdateRaggedTile(segment, begin, end, lane, mark);
    }
    SetMark(mark, kTileUpdated);
  });
}

__global__ void __launch_bounds__(kBlockThreads)
    UndoKernel(const __grid_constant__ Batch<UpdateSegment> batch, Journal journal) {
  ForEachTile(batch, [&](const UpdateSegment& segment, std::size_t begin, std::size_t end) {
    TileMark* const mark = segment.marks + begin / kTileElements;
    const TileMark torn = __ldcs(mark);
    if (torn == kTileUntouched || torn > journal.lane_count) return;
    for (std::size_t i = begin + threadIdx.x; i < end; i += kBlockThreads) {
      StoreState(SavedState(journal.lanes + (torn - 1) * kLaneFloats, i), segment, i);
    }
    SetMark(mark, kTileUntouched);
  });
}

struct RescaleWork {
  __device__ static bool IsVectorized(const RescaleSegment& segment) {
    return IsAligned(segment.values);
  }

  template <int Width>
  __device__ void Run(const RescaleSegment& segment, std::size_t i) const {
    Floats<Width> values = Load<Width>(segment.values, i);
    for (int lane = 0; lane < Width; ++lane) {
      values[lane] = segment.clamp(values[lane]) * segment.scale;
    }
    Store(values, segment.values, i);
  }
};

template <typename Segment, typename Work>
__global__ void __launch_bounds__(kBlockThreads)
    ElementwiseKernel(const __grid_constant__ Batch<Segment> batch) {
  const Work work{};
  ForEachElement(batch, work);
}

// A segment, and room for a partial norm from each block that takes some of its tiles.
struct MeasuredSegment : NormSegment {
  double* of_blocks;
};

struct Total {
  const double* of_blocks;
  double* partial;
  std::size_t blocks;
  std::size_t count = 1;  // It is one tile's work.
};

struct MeasureWork {
  __device__ static bool IsVectorized(const NormSegment& segment) {
    return IsAligned(segment.values);
  }

  template <int Width>
  __device__ void Run(const NormSegment& segment, std::size_t i) {
    const Floats<Width> values = Load<Width>(segment.values, i);
    for (int lane = 0; lane < Width; ++lane) {
      partial = norm.Combine(partial, norm.OfValue(segment.clamp(values[lane])));
    }
  }

  VectorNorm norm;
  double partial;
};

__device__ void StoreOfBlock(double partial, VectorNorm norm, double* to) {
  partial = ReduceInTeam(partial, kBlockThreads,
                         [norm](double a, double b) { return norm.Combine(a, b); });
  if (threadIdx.x == 0) __stcs(to, partial);
}

__global__ void __launch_bounds__(kBlockThreads)
    MeasureKernel(const __grid_constant__ Batch<MeasuredSegment> batch, VectorNorm norm) {
  MeasureWork work{norm, norm.OfNothing()};
  ForEachTile(batch, [&](const MeasuredSegment& segment, std::size_t begin, std::size_t end) {
    ForEachElementOfTile(segment, begin, end, work);
    if (begin + std::size_t{gridDim.x} * kTileElements < segment.count) return;
    StoreOfBlock(work.partial, norm, segment.of_blocks + begin / kTileElements % gridDim.x);
    work.partial = norm.OfNothing();
  });
}

__global__ void __launch_bounds__(kBlockThreads)
    TotalKernel(const __grid_constant__ Batch<Total> batch, VectorNorm norm) {
  ForEachTile(batch, [&](const Total& total, std::size_t /*begin*/, std::size_t /*end*/) {
    double partial = norm.OfNothing();
    for (std::size_t i = threadIdx.x; i < total.blocks; i += kBlockThreads) {
      partial = norm.Combine(partial, __ldcs(total.of_blocks + i));
    }
    StoreOfBlock(partial, norm, total.partial);
  });
}

std::size_t BlocksFor(const NormSegment& segment, int multiprocessors) {
  return std::min<std::size_t>(CountTiles(segment.count), MaxBlocks(multiprocessors));
}

}  // namespace

cudaError_t Convert(const std::vector<ConvertSegment>& segments, Queue queue) {
  return LaunchBatches(ElementwiseKernel<ConvertSegment, ConvertWork>, segments,
                       MaxBlocks(queue.multiprocessors), queue);
}

cudaError_t Accumulate(const std::vector<AccumulateSegment>& segments, Queue queue) {
  for (const std::vector<Addition>& round : PlanAdditions(segments)) {
    const cudaError_t error = LaunchBatches(ElementwiseKernel<Addition, AdditionWork>, round,
                                            MaxBlocks(queue.multiprocessors), queue);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

cudaError_t Update(const std::vector<UpdateSegment>& segments, Journal journal, Queue queue) {
  return LaunchBatches(UpdateKernel, segments, journal.lane_count, queue, journal);
}

cudaError_t UndoTornTiles(const std::vector<UpdateSegment>& segments, Journal journal,
                          Queue queue) {
  return LaunchBatches(UndoKernel, segments, MaxBlocks(queue.multiprocessors), queue, journal);
}

std::size_t JournalLanes(std::size_t elements, int multiprocessors, std::size_t l2_bytes) {
  constexpr std::size_t kLeastTilesPerLane = 16;
  // The lanes get up to half of the cache, but no multiprocessor is left idle for that.
  const auto lanes_each = std::clamp<std::size_t>(l2_bytes / 2 / kLaneBytes / multiprocessors, 1,
                                                  kUpdateBlocksPerMultiprocessor);
  return std::clamp<std::size_t>(CountTiles(elements) / kLeastTilesPerLane, 1,
                                 lanes_each * multiprocessors);
}

cudaError_t Rescale(const std::vector<RescaleSegment>& segments, Queue queue) {
  return LaunchBatches(ElementwiseKernel<RescaleSegment, RescaleWork>, segments,
                       MaxBlocks(queue.multiprocessors), queue);
}

std::size_t MeasureWorkspace(const std::vector<NormSegment>& segments, int multiprocessors) {
  std::size_t doubles = 0;
  for (const NormSegment& segment : segments) doubles += 1 + BlocksFor(segment, multiprocessors);
  return doubles;
}

cudaError_t Measure(const std::vector<NormSegment>& segments, VectorNorm norm, double* workspace,
                    Queue queue) {
  std::vector<MeasuredSegment> measured;
  std::vector<Total> totals;
  double* next = workspace + segments.size();
  for (const NormSegment& segment : segments) {
    measured.push_back({segment, next});
    totals.push_back({next, workspace + totals.size(), BlocksFor(segment, queue.multiprocessors)});
    next += totals.back().blocks;
  }
  const unsigned blocks = MaxBlocks(queue.multiprocessors);
  const cudaError_t error = LaunchBatches(MeasureKernel, measured, blocks, queue, norm);
  return error != cudaSuccess ? error : LaunchBatches(TotalKernel, totals, blocks, queue, norm);
}

}  // namespace paramd::kernels::cuda
