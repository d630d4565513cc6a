#include "client/forecast.h"

#include <algorithm>
#include <utility>

namespace paramd::client {
namespace {

// Two places in the trace are compared over this many fetches, and this many places are tried.
constexpr Due kMostCompared = 16;
constexpr int kMostPlaces = 256;
// A reader ends no step, so its trace is cut at about this length.
constexpr std::size_t kMostUses = std::size_t{1} << 18;

}  // namespace

Forecast::Forecast(const v1::JobSpec& spec)
    : spec_(spec), step_end_(spec.tensors_size()), latest_(step_end_ + 1) {
  Append(step_end_);
}

void Forecast::Append(TensorId tensor) {
  const Due time = oldest_ + trace_.size();
  const Due previous = std::exchange(latest_[tensor], time);
  if (previous >= oldest_) trace_[previous - oldest_].next = time;
  trace_.push_back({.tensor = tensor, .step = step_, .previous = previous});
  if (trace_.size() > kMostUses + (4 * latest_.size())) ForgetBefore(oldest_ + 1);
}

void Forecast::ForgetBefore(Due time) {
  for (; oldest_ < time; ++oldest_) trace_.pop_front();
  if (echo_ < oldest_) is_lost_ = true;
}

Due Forecast::Observe(TensorId tensor) {
  if (tensor != trace_.back().tensor) {
    Append(tensor);
    if (!is_lost_ && At(echo_ + 1).tensor == tensor) {
      ++echo_;
    } else {
      const Due found = FindEcho();
      is_lost_ = found == 0;
      if (!is_lost_) echo_ = found;
    }
  }
  // Among tensors of which nothing is known, the oldest is evicted first.
  if (is_lost_) return (2 * kUnknown) - now();
  const Use& echo = At(echo_);
  // Among spent tensors the newest is evicted first, since its memory is warm and probably has the
  // size that is wanted next.
  if (At(echo.next).step != echo.step && TensorOf(spec_, tensor).trainable()) return kSpent + now();
  return now() + (echo.next - echo_);
}

Due Forecast::FindEcho() const {
  Due best = 0;
  Due best_length = 1;
  Due place = trace_.back().previous;
  for (int tried = 0; place >= oldest_ && tried < kMostPlaces; ++tried) {
    const Due most = std::min(kMostCompared, place - oldest_ + 1);
    Due length = 1;
    while (length < most && At(place - length).tensor == At(now() - length).tensor) ++length;
    // Of equal places, the first after the replay's is best, since fetches may have been skipped.
    if (length > best_length || (best != 0 && length == best_length && place > echo_)) {
      best = place;
      best_length = length;
    }
    place = At(place).previous;
  }
  return best;
}

void Forecast::EndStep() {
  if (trace_.back().tensor == step_end_) return;
  Append(step_end_);
  ++step_;
  echo_ = trace_.back().previous;
  is_lost_ = echo_ < oldest_;
  // The step before the last is kept too, in case the last was cut short.
  if (!is_lost_) ForgetBefore(At(echo_).previous);
}

std::vector<TensorId> Forecast::Upcoming(std::size_t count) const {
  std::vector<TensorId> upcoming;
  for (Due ahead = 0; !is_lost_ && ahead < count; ++ahead) {
    // A replay that reaches the present begins again.
    const TensorId tensor = At(echo_ + 1 + (ahead % (now() - echo_))).tensor;
    if (tensor == step_end_) break;
    upcoming.push_back(tensor);
  }
  return upcoming;
}

}  // namespace paramd::client
