#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/spec.h"

namespace paramd::client {

// When a tensor is expected to be fetched next, on a clock that counts fetches. Later is greater.
using Due = std::uint64_t;

// Predicts the next fetch from what followed the same two fetches last time. One fetch alone would
// not tell the forward pass from the backward pass. Not thread-safe.
class Forecast {
 public:
  // A Due at or above this is not a prediction, and only orders copies for eviction.
  static constexpr Due kUnknown = Due{1} << 62;
  // A Due at or above this means that the tensor is spent: it will change before it is wanted
  // again.
  static constexpr Due kSpent = 3 * kUnknown;

  explicit Forecast(const v1::JobSpec& spec);

  // Records a fetch, and returns when `tensor` is expected to be wanted again.
  Due Observe(TensorId tensor);

  // Nothing is predicted past the end of a step, where the trainable weights change.
  void EndStep();

  Due now() const { return now_; }

  // Returns the tensors predicted for the times from now() + 1 on, at most `count`. They may
  // repeat.
  std::vector<TensorId> Upcoming(std::size_t count) const;

 private:
  static constexpr TensorId kNone = std::numeric_limits<TensorId>::max();
  using Context = std::pair<TensorId, TensorId>;  // The last two tensors fetched.

  struct Pattern {
    TensorId successor = kNone;
    // After how many fetches the context's second tensor was wanted again, and at what time.
    Due reuse_after = 0;
    Due reused_at = 0;
    bool last_of_step = false;
  };

  struct Use {
    Context context;
    Due time;
  };

  const v1::JobSpec& spec_;
  Due now_ = 0;
  Due step_began_ = 0;
  Context context_ = {kNone, kNone};
  absl::flat_hash_map<Context, Pattern> patterns_;
  std::vector<std::optional<Use>> last_uses_;  // By tensor.
};

}  // namespace paramd::client
