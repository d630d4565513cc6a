// The arguments of the optimizer kernels, shared by every implementation.
//
// A kernel takes a list of segments, so that many tensors cost one launch. Pointers need only the
// alignment of their element type. No two segments of a launch may write the same memory.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "kernels/anywhere.h"
#include "kernels/float_type.h"

namespace paramd::kernels {

// to[i] = from[i], rounded to nearest even. NaN stays NaN, and overflow gives infinity.
struct ConvertSegment {
  const void* from;
  FloatType from_type;
  void* to;
  FloatType to_type;
  std::size_t count;
};

// sum[i] += gradient[i], or sum[i] = gradient[i] if `first`, so that sums need no zeroing.
struct AccumulateSegment {
  const void* gradient;
  FloatType type;
  float* sum;
  std::size_t count;
  bool first;
};

// A NaN stays a NaN.
struct Clamp {
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();

  bool operator==(const Clamp& other) const { return low == other.low && high == other.high; }
  PARAMD_ANYWHERE float operator()(float value) const {
    const float raised = value < low ? low : value;
    return raised > high ? high : raised;
  }
};

// values[i] = clamp(values[i]) * scale.
struct RescaleSegment {
  float* values;
  std::size_t count;
  Clamp clamp;
  float scale;
};

// The values are measured as if they had been clamped.
struct NormSegment {
  const float* values;
  std::size_t count;
  Clamp clamp{};
};

// A vector norm of any order, as torch.linalg.vector_norm has them. Kernels give partial norms,
// which combine across pieces. In double precision the square of a float is exact, and neither
// overflows nor underflows, so a partial 2-norm is finite if and only if every value is.
struct VectorNorm {
  double order = 2;

  PARAMD_ANYWHERE bool is_extreme() const { return fabs(order) == HUGE_VAL; }
  PARAMD_ANYWHERE double OfNothing() const { return order == -HUGE_VAL ? HUGE_VAL : 0; }

  PARAMD_ANYWHERE double OfValue(double value) const {
    if (order == 2) return value * value;
    if (order == 0) return value != 0 ? 1 : 0;
    return order == 1 || is_extreme() ? fabs(value) : pow(fabs(value), order);
  }

  PARAMD_ANYWHERE double Combine(double a, double b) const {
    if (!is_extreme() || std::isnan(a) || std::isnan(b)) return a + b;
    return (a < b) == (order > 0) ? b : a;
  }

  double Finish(double partial) const {
    return order == 0 || is_extreme() ? partial : std::pow(partial, 1 / order);
  }
};

// One update's constants, computed once in double precision by one of the functions below.
struct UpdateRule {
  enum class Kind : std::uint8_t { kSgd, kSgdMomentum, kSgdNesterov, kAdam, kLion, kAdagrad };

  Kind kind;
  float gradient_scale;  // Averaging, unscaling and clipping in one factor.
  float l2_decay;        // g += l2_decay * w, before the moments.
  float weight_keep;     // w *= weight_keep: 1 - lr * decay for AdamW and Lion, else 1.
  float step_size;       // lr, with Adam's bias correction or Adagrad's decay.
  float beta1;           // For SGD, this is the momentum.
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float inverse_sqrt_bias2;  // 1 / sqrt(1 - beta2^t).
  float eps;
  // A moment of smaller magnitude is stored as zero. Without gradients, moments decay into
  // denormals and stay there, which makes some CPUs many times slower. This is the only departure
  // from torch.optim. The value is the least normal float, or 0 if that would visibly change
  // results.
  float least_moment;
};

struct AdamOptions {
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  bool decoupled_decay;  // True for AdamW.
};

struct SgdOptions {
  double lr;
  double momentum;
  double weight_decay;
  bool nesterov;
};

struct LionOptions {
  double lr;
  double beta1;
  double beta2;
  double weight_decay;
};

struct AdagradOptions {
  double lr;
  double lr_decay;
  double eps;
  double weight_decay;
};

// `step` counts this tensor's updates from 1.
UpdateRule AdamRule(const AdamOptions& options, std::uint64_t step, double gradient_scale);
UpdateRule SgdRule(const SgdOptions& options, double gradient_scale);
UpdateRule LionRule(const LionOptions& options, double gradient_scale);
UpdateRule AdagradRule(const AdagradOptions& options, std::uint64_t step, double gradient_scale);

// An update can be finished by another process if its own is killed. It cuts each segment into
// tiles. For each tile that is not yet updated, a worker saves the old values to its lane of the
// journal, marks the tile with that lane, updates the tile, and marks it as updated.
//
// Marks are cleared before each step. After a kill, undo the torn tiles of all segments, and only
// then run the update again, since it overwrites the lanes.
inline constexpr std::size_t kTileElements = 4096;

constexpr std::size_t CountTiles(std::size_t elements) {
  return (elements + kTileElements - 1) / kTileElements;
}

// Any value n but these two means that the tile is torn: it may be half updated, and its old values
// are in lane n - 1.
using TileMark = std::uint32_t;
inline constexpr TileMark kTileUntouched = 0;
inline constexpr TileMark kTileUpdated = 0xffffffff;

// A lane holds a tile of the master, then of the first moment, then of the second.
inline constexpr std::size_t kLaneFloats = 3 * kTileElements;
inline constexpr std::size_t kLaneBytes = kLaneFloats * sizeof(float);

// An update uses at most one worker for each lane. Updates that may run at the same time need
// separate journals.
struct Journal {
  float* lanes;            // Fastest if aligned to 64 bytes.
  std::size_t lane_count;  // At least 1.
};

// Scale, update and cast in one pass. Moments start at zero.
struct UpdateSegment {
  UpdateRule rule;
  const float* gradient;
  float* master;
  float* first_moment;   // Unused by kSgd.
  float* second_moment;  // Used by kAdam alone.
  void* weight;          // The 16-bit copy of the master. Unused if `weight_type` is kF32.
  FloatType weight_type;
  std::size_t count;
  TileMark* marks;  // CountTiles(count) of them.
};

}  // namespace paramd::kernels
