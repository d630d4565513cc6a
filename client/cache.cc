#include "client/cache.h"

#include <algorithm>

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
  bytes_ -= Charge(found.mapped().copy->memory.view.size());
  return std::move(found.mapped().copy);
}

void Cache::Reschedule(TensorId tensor, Due due) {
  const auto found = entries_.find(tensor);
  if (found == entries_.end() || found->second.due == due) return;
  schedule_.erase({std::exchange(found->second.due, due), tensor});
  schedule_.emplace(due, tensor);
}

std::size_t Cache::Charge(std::size_t bytes) const {
  return std::min(bytes, std::max<std::size_t>(capacity_bytes_ / 2, 1));
}

bool Cache::MakeRoom(std::size_t bytes, Due now, std::optional<Guess> guess) {
  if (Charge(bytes) > capacity_bytes_) return false;
  while (Charge(bytes) > capacity_bytes_ - bytes_) {
    if (const auto [due, tensor] = *schedule_.begin(); due + kGrace < now) {
      Take(tensor);
      continue;
    }
    const auto victim = std::find_if(schedule_.rbegin(), schedule_.rend(), [&](const auto& entry) {
      const auto [due, tensor] = entry;
      if (!guess) return true;
      // A large copy that will be wanted again is worth more than a longer lead of small ones.
      const bool is_dear =
          due < Forecast::kUnknown && IsLarge(entries_.at(tensor).copy->memory.view.size());
      return tensor != guess->in_use && (!is_dear || IsLarge(bytes) || guess->due == now + 1);
    });
    if (victim == schedule_.rend() || (guess && victim->first <= guess->due)) return false;
    Take(victim->second);
  }
  return true;
}

void Cache::DropSpent(TensorId spared) {
  for (auto next = schedule_.lower_bound({Forecast::kSpent, 0}); next != schedule_.end();) {
    if (const TensorId tensor = (next++)->second; tensor != spared) Take(tensor);
  }
}

void Cache::Insert(TensorId tensor, std::shared_ptr<Copy> copy, Due due) {
  const std::size_t charge = Charge(copy->memory.view.size());
  if (charge > capacity_bytes_ - bytes_) return;
  bytes_ += charge;
  entries_[tensor] = {std::move(copy), due};
  schedule_.emplace(due, tensor);
}

}  // namespace paramd::client
