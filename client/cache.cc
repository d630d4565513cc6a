#include "client/cache.h"

namespace paramd::client {
namespace {

// A copy that is overdue by more than this many fetches counts as mispredicted.
constexpr Due kGrace = 16;

}  // namespace

std::shared_ptr<Copy> Cache::Find(TensorId tensor) const {
  const auto found = entries_.find(tensor);
  return found == entries_.end() ? nullptr : found->second.copy;
}

std::shared_ptr<Copy> Cache::Take(TensorId tensor) {
  const auto found = entries_.extract(tensor);
  if (!found) return nullptr;
  schedule_.erase({found.mapped().due, tensor});
  bytes_ -= found.mapped().copy->memory.view.size();
  return std::move(found.mapped().copy);
}

void Cache::Reschedule(TensorId tensor, Due due) {
  const auto found = entries_.find(tensor);
  if (found == entries_.end() || found->second.due == due) return;
  schedule_.erase({std::exchange(found->second.due, due), tensor});
  schedule_.emplace(due, tensor);
}

bool Cache::MakeRoom(std::size_t bytes, Due now, std::optional<Due> guess_due) {
  if (bytes > capacity_bytes_) return false;
  while (bytes > capacity_bytes_ - bytes_) {
    const bool overdue = schedule_.begin()->first + kGrace < now;
    const auto [due, victim] = overdue ? *schedule_.begin() : *schedule_.rbegin();
    if (guess_due && !overdue && due < Forecast::kUnknown) {
      const bool dear = entries_.at(victim).copy->memory.view.size() > capacity_bytes_ / 4;
      if (due <= *guess_due || dear) return false;
    }
    Take(victim);
  }
  return true;
}

void Cache::DropSpent(TensorId spared) {
  for (auto next = schedule_.lower_bound({Forecast::kSpent, 0}); next != schedule_.end();) {
    if (const TensorId tensor = (next++)->second; tensor != spared) Take(tensor);
  }
}

void Cache::Insert(TensorId tensor, std::shared_ptr<Copy> copy, Due due) {
  if (copy->memory.view.size() > capacity_bytes_ - bytes_) return;
  bytes_ += copy->memory.view.size();
  entries_[tensor] = {std::move(copy), due};
  schedule_.emplace(due, tensor);
}

}  // namespace paramd::client
