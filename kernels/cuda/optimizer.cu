// reference/optimizer.cc has the formulas. This file is built without fused multiply-adds, so that
// the results match exactly.
#include <cmath>

#include "kernels/cuda/batch.cuh"
#include "kernels/cuda/floats.cuh"
#include "kernels/cuda/optimizer.h"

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

struct AccumulateWork {
  __device__ static bool IsVectorized(const AccumulateSegment& segment) {
    return IsAligned(segment.gradient, segment.type) && IsAligned(segment.sum);
  }

  template <int Width>
  __device__ void Run(const AccumulateSegment& segment, std::size_t i) const {
    Floats<Width> sum = Load<Width>(segment.gradient, segment.type, i);
    if (!segment.first) {
      const Floats<Width> earlier = Load<Width>(segment.sum, i);
      for (int lane = 0; lane < Width; ++lane) sum[lane] += earlier[lane];
    }
    Store(sum, segment.sum, i);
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

struct UpdateWork {
  __device__ static bool IsVectorized(const UpdateSegment& segment) {
    return IsAligned(segment.gradient) && IsAligned(segment.master) &&
           IsAligned(segment.first_moment) && IsAligned(segment.second_moment) &&
           IsAligned(segment.weight, segment.weight_type);
  }

  template <int Width>
  __device__ void Run(const UpdateSegment& segment, std::size_t i) const {
    const bool has_first = segment.rule.kind != UpdateRule::Kind::kSgd;
    const bool has_second = segment.rule.kind == UpdateRule::Kind::kAdam;
    // All loads come before any arithmetic, so that they are in flight together.
    const Floats<Width> gradient = Load<Width>(segment.gradient, i);
    Floats<Width> master = Load<Width>(segment.master, i);
    Floats<Width> first = has_first ? Load<Width>(segment.first_moment, i) : Floats<Width>{};
    Floats<Width> second = has_second ? Load<Width>(segment.second_moment, i) : Floats<Width>{};

    for (int lane = 0; lane < Width; ++lane) {
      UpdateElement(segment.rule, gradient[lane], master[lane], first[lane], second[lane]);
    }

    Store(master, segment.master, i);
    if (has_first) Store(first, segment.first_moment, i);
    if (has_second) Store(second, segment.second_moment, i);
    if (segment.weight_type != FloatType::kF32) {
      Store(master, segment.weight, segment.weight_type, i);
    }
  }
};

struct SquaresWork {
  __device__ static bool IsVectorized(const NormSegment& segment) {
    return IsAligned(segment.values);
  }

  template <int Width>
  __device__ void Run(const NormSegment& segment, std::size_t i) {
    const Floats<Width> values = Load<Width>(segment.values, i);
    for (int lane = 0; lane < Width; ++lane) {
      const double value = values[lane];
      sum += value * value;
    }
  }

  double sum = 0;
};

template <typename Segment, typename Work>
__global__ void __launch_bounds__(kBlockThreads)
    ElementwiseKernel(const __grid_constant__ Batch<Segment> batch) {
  const Work work{};
  ForEachElement(batch, work);
}

// Adds the sum of all threads' `value` to `total`, in a fixed order. It runs once in a block's
// life, so a tree would gain nothing.
__device__ void AddBlockSum(double value, double* total) {
  __shared__ double values[kBlockThreads];
  values[threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.x != 0) return;
  double sum = __ldcs(total);
  for (const double each : values) sum += each;
  __stcs(total, sum);
}

__global__ void __launch_bounds__(kBlockThreads)
    SquaresKernel(const __grid_constant__ Batch<NormSegment> batch, double* block_sums) {
  SquaresWork work;
  ForEachElement(batch, work);
  AddBlockSum(work.sum, block_sums + blockIdx.x);
}

__global__ void __launch_bounds__(kBlockThreads)
    TotalKernel(const double* block_sums, unsigned count, double* total) {
  double sum = 0;
  for (unsigned i = threadIdx.x; i < count; i += kBlockThreads) sum += __ldcs(block_sums + i);
  AddBlockSum(sum, total);
}

}  // namespace

cudaError_t Convert(const std::vector<ConvertSegment>& segments, Queue queue) {
  return LaunchBatches(ElementwiseKernel<ConvertSegment, ConvertWork>, segments, queue);
}

cudaError_t Accumulate(const std::vector<AccumulateSegment>& segments, Queue queue) {
  return LaunchBatches(ElementwiseKernel<AccumulateSegment, AccumulateWork>, segments, queue);
}

cudaError_t Update(const std::vector<UpdateSegment>& segments, Queue queue) {
  return LaunchBatches(ElementwiseKernel<UpdateSegment, UpdateWork>, segments, queue);
}

std::size_t SumSquaresWorkspace(int multiprocessors) { return 1 + MaxBlocks(multiprocessors); }

cudaError_t SumSquares(const std::vector<NormSegment>& segments, double* workspace, Queue queue) {
  double* const block_sums = workspace + 1;
  const std::size_t bytes = SumSquaresWorkspace(queue.multiprocessors) * sizeof(double);
  cudaError_t error = cudaMemsetAsync(workspace, 0, bytes, queue.stream);
  if (error == cudaSuccess) error = LaunchBatches(SquaresKernel, segments, queue, block_sums);
  if (error != cudaSuccess) return error;
  return Launch(TotalKernel, 1, queue, block_sums, MaxBlocks(queue.multiprocessors), workspace);
}

}  // namespace paramd::kernels::cuda
