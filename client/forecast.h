#pragma once

#include <cstddef>
#include <limits>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/spec.h"

namespace paramd::client {

// Predicts which tensors will be fetched next: whatever followed the last two the last time. Two,
// because one alone does not tell the forward pass from the backward pass. Not thread-safe.
class Forecast {
 public:
  explicit Forecast(std::size_t tensor_count) : max_entries_(1024 + (8 * tensor_count)) {}

  void Observe(TensorId tensor);

  // Nothing is predicted past the end of a step, where the weights change.
  void EndStep();

  // At most `count` tensors, in order. They may repeat.
  std::vector<TensorId> Upcoming(std::size_t count) const;

 private:
  static constexpr TensorId kNone = std::numeric_limits<TensorId>::max();
  using Context = std::pair<TensorId, TensorId>;

  const std::size_t max_entries_;
  Context context_ = {kNone, kNone};
  absl::flat_hash_map<Context, TensorId> successors_;
};

}  // namespace paramd::client
