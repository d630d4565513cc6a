#include "client/forecast.h"

namespace paramd::client {

Forecast::Forecast(const v1::JobSpec& spec) : spec_(spec), last_uses_(spec.tensors().size()) {}

Due Forecast::Observe(TensorId tensor) {
  if (tensor != context_.second) {
    // Starts over if the order of fetches is too erratic to be worth remembering.
    if (patterns_.size() > 1024 + (8 * last_uses_.size())) patterns_.clear();
    ++now_;
    patterns_[context_].successor = tensor;
    context_ = {context_.second, tensor};
    if (const auto last = std::exchange(last_uses_[tensor], Use{context_, now_})) {
      Pattern& pattern = patterns_[last->context];
      pattern = {
          .successor = pattern.successor, .reuse_after = now_ - last->time, .reused_at = now_};
    }
  }
  const Pattern& pattern = patterns_[context_];
  // Among spent tensors the newest is evicted first, since its memory is warm and probably has the
  // size that is wanted next.
  if (pattern.last_of_step) return kSpent + now_;
  // Among tensors that were never fetched again, the oldest is evicted first.
  if (pattern.reuse_after == 0) return (2 * kUnknown) - now_;
  return now_ + pattern.reuse_after;
}

void Forecast::EndStep() {
  patterns_[context_].successor = kNone;
  context_ = {kNone, kNone};
  for (TensorId tensor = 0; tensor < last_uses_.size(); ++tensor) {
    if (!last_uses_[tensor] || !TensorOf(spec_, tensor).trainable()) continue;
    // A fetch is not marked as the last if the tensor came again after it earlier in this step, as
    // happens with several micro-batches.
    Pattern& pattern = patterns_[last_uses_[tensor]->context];
    pattern.last_of_step = pattern.reused_at <= step_began_;
    last_uses_[tensor].reset();
  }
  step_began_ = now_;
}

std::vector<TensorId> Forecast::Upcoming(std::size_t count) const {
  std::vector<TensorId> upcoming;
  for (Context context = context_; upcoming.size() < count;) {
    const auto pattern = patterns_.find(context);
    if (pattern == patterns_.end() || pattern->second.successor == kNone) break;
    upcoming.push_back(pattern->second.successor);
    context = {context.second, upcoming.back()};
  }
  return upcoming;
}

}  // namespace paramd::client
