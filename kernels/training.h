// The arguments of the training kernels. Every implementation has a `Run` for Rope, and for each
// Forward and Backward struct below. reference/training.cc has the formulas.
//
// Arithmetic is in fp32, whatever the arrays hold, and any mix of types works. Pointers need only
// the alignment of their element type. Outputs overlap nothing, unless their comment allows it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/float_type.h"

namespace paramd::kernels {

// Rows of consecutive elements, which start `stride` elements apart. A vector is one row.
template <typename Void>
struct Rows {
  Void* data = nullptr;
  FloatType type = FloatType::kF32;
  std::size_t stride = 0;
};
using Input = Rows<const void>;
using Output = Rows<void>;

// A forward pass saves this many floats of each row for its backward pass.
inline constexpr std::size_t kStatisticsPerRow = 2;

struct Norm {
  enum class Form : std::uint8_t {
    kLlama,  // RMSNorm that rounds to x's type, and then multiplies by the weight.
    kGemma,  // RMSNorm that multiplies by 1 + weight, and then rounds.
    kLayer,  // LayerNorm.
  };

  Form form;
  std::size_t rows;
  std::size_t width;
  Input x;
  Input weight;  // Optional.
};

struct NormForward {
  Norm norm;
  float eps;
  Input bias;  // Optional, and for kLayer alone.
  Output y;
  float* statistics;
};

struct NormBackward {
  Norm norm;
  const float* statistics;
  Input dy;
  Output dx;
  Output dweight;    // Optional.
  Output dbias;      // Optional, and for kLayer alone.
  float* workspace;  // Needs NormWorkspace floats for each of `dweight` and `dbias` that is set.
};

// y = activation(gate) * up. The activation is rounded to the gate's type first.
struct Glu {
  enum class Activation : std::uint8_t { kSilu, kGeluTanh };

  Activation activation;
  std::size_t rows;
  std::size_t width;
  Input gate;
  Input up;
};

struct GluForward {
  Glu glu;
  Output y;
};

struct GluBackward {
  Glu glu;
  Input dy;
  Output dgate;
  Output dup;
};

// An array of [batch, heads, tokens] rows. A stride of 0 broadcasts along that dimension.
template <typename Void>
struct Heads {
  Void* data = nullptr;
  FloatType type = FloatType::kF32;
  std::size_t batch_stride = 0;
  std::size_t head_stride = 0;
  std::size_t token_stride = 0;
};

// Rotates the pairs (j, j + rotated_width / 2) of each head, and copies the rest of it.
struct Rope {
  struct Operand {
    std::size_t heads;
    Heads<const void> from;
    Heads<void> to;
  };

  bool backward;  // Turns the gradients of the results into those of the operands.
  std::size_t batch;
  std::size_t tokens;
  std::size_t width;
  // Must be even. The rows of `cos` and `sin` have this width, and serve all heads.
  std::size_t rotated_width;
  Heads<const void> cos;
  Heads<const void> sin;
  Operand q;
  Operand k;
};

// A loss for each row, as torch computes it with reduction "none". An ignored row is not read, and
// its loss and gradient are 0. Any other label that is out of range makes them NaN.
struct CrossEntropy {
  std::size_t rows;
  std::size_t classes;
  Input logits;
  const std::int64_t* labels;
  const float* class_weights = nullptr;
  std::int64_t ignore_index = -100;
  float label_smoothing = 0;
  float softcap = 0;  // Unless 0, a logit z counts as softcap * tanh(z / softcap).
  float z_loss = 0;   // Adds z_loss * logsumexp^2, times the weight of the label's class.
};

struct CrossEntropyForward {
  CrossEntropy loss;
  float* losses;
  float* statistics;
  // Optional. Receives the first class with the largest logit, or -1 if the label is ignored or
  // invalid.
  std::int64_t* predictions = nullptr;
};

struct CrossEntropyBackward {
  CrossEntropy loss;
  const float* statistics;
  const float* dlosses;
  std::size_t dlosses_stride;  // 0 gives every row the same value.
  Output dlogits;              // May be the same memory as the logits.
};

}  // namespace paramd::kernels
