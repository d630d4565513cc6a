#include "client/forecast.h"

namespace paramd::client {

void Forecast::Observe(TensorId tensor) {
  if (tensor == context_.second) return;
  if (successors_.size() >= max_entries_) successors_.clear();  // The order is too erratic.
  successors_[context_] = tensor;
  context_ = {context_.second, tensor};
}

void Forecast::EndStep() {
  successors_.erase(context_);
  context_ = {kNone, kNone};
}

std::vector<TensorId> Forecast::Upcoming(std::size_t count) const {
  std::vector<TensorId> upcoming;
  for (Context context = context_; upcoming.size() < count;) {
    const auto next = successors_.find(context);
    if (next == successors_.end()) break;
    upcoming.push_back(next->second);
    context = {context.second, next->second};
  }
  return upcoming;
}

}  // namespace paramd::client
