#include "client/cache.h"

namespace paramd::client {

std::shared_ptr<Copy> Cache::Find(TensorId tensor, std::uint64_t oldest_version) {
  const auto found = index_.find(tensor);
  if (found == index_.end() || found->second->copy->version < oldest_version) return nullptr;
  newest_first_.splice(newest_first_.begin(), newest_first_, found->second);
  return found->second->copy;
}

std::shared_ptr<Copy> Cache::Take(TensorId tensor) {
  const auto found = index_.extract(tensor);
  if (!found) return nullptr;
  std::shared_ptr<Copy> copy = std::move(found.mapped()->copy);
  newest_first_.erase(found.mapped());
  bytes_ -= copy->memory.view.size();
  return copy;
}

void Cache::MakeRoom(std::size_t bytes) {
  if (bytes > capacity_bytes_) return;
  while (bytes > capacity_bytes_ - bytes_) Take(newest_first_.back().tensor);
}

void Cache::Insert(TensorId tensor, std::shared_ptr<Copy> copy) {
  if (copy->memory.view.size() > capacity_bytes_ - bytes_) return;
  bytes_ += copy->memory.view.size();
  newest_first_.push_front({tensor, std::move(copy)});
  index_[tensor] = newest_first_.begin();
}

}  // namespace paramd::client
