#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

#include "core/spec.h"

namespace paramd::client {

// When a tensor is expected to be fetched next, on a clock that counts fetches. Later is greater.
using Due = std::uint64_t;

// Predicts fetches by replaying earlier ones. A step is expected to repeat the last, position by
// position, which tells a forward pass from its recomputation. Where it departs from that, the
// replay moves to the place whose fetches are most like the latest. Not thread-safe.
class Forecast {
 public:
  // A Due at or above this is not a prediction, and only orders copies for eviction.
  static constexpr Due kUnknown = Due{1} << 62;
  // A Due at or above this means that the tensor is spent: it will change before it is wanted
  // again.
  static constexpr Due kSpent = 3 * kUnknown;

  explicit Forecast(const v1::JobSpec& spec);

  // Records a fetch, and returns when `tensor` is expected to be wanted again. Fetches of one
  // tensor in a row count as one.
  Due Observe(TensorId tensor);

  // Nothing is predicted past the end of a step, where the trainable weights change.
  void EndStep();

  Due now() const { return oldest_ + trace_.size() - 1; }

  // Returns the tensors predicted for the times from now() + 1 on, at most `count`. They may
  // repeat.
  std::vector<TensorId> Upcoming(std::size_t count) const;

 private:
  struct Use {
    TensorId tensor;
    std::uint64_t step;
    // The times of the tensor's neighbouring uses, or 0.
    Due previous = 0;
    Due next = 0;
  };

  const Use& At(Due time) const { return trace_[time - oldest_]; }
  void Append(TensorId tensor);
  void ForgetBefore(Due time);
  // Returns the earlier time that now() is most like, or 0 if the last two fetches are a new pair.
  Due FindEcho() const;

  const v1::JobSpec& spec_;
  const TensorId step_end_;  // The trace marks the end of a step as a use of this tensor.
  std::deque<Use> trace_;
  Due oldest_ = 1;           // The time of the trace's first use.
  std::vector<Due> latest_;  // Each tensor's last use, or 0.
  std::uint64_t step_ = 0;
  Due echo_ = 0;  // The earlier time that is being replayed. While lost, it is the last such time.
  bool is_lost_ = true;
};

}  // namespace paramd::client
