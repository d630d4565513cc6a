#include "server/shard/budget.h"

#include "core/mapping.h"
#include "core/placement.h"

namespace paramd::server {

void Budget::set_limit(std::uint64_t bytes) {
  const MutexLock lock(mutex_);
  limit_ = bytes;
}

std::uint64_t Budget::used() const {
  const MutexLock lock(mutex_);
  return used_;
}

bool Budget::Take(std::uint64_t bytes) {
  {
    const MutexLock lock(mutex_);
    if (used_ + bytes > limit_) return false;
    used_ += bytes;
  }
  if (on_take_) on_take_();
  return true;
}

void Budget::Charge(std::uint64_t bytes) {
  const MutexLock lock(mutex_);
  used_ += bytes;
}

void Budget::Return(std::uint64_t bytes) {
  const MutexLock lock(mutex_);
  used_ -= bytes;
}

std::optional<Buffer> Budget::Allocate(std::size_t bytes) {
  const std::uint64_t cost = (bytes + kPageBytes - 1) / kPageBytes * kPageBytes;
  if (!Take(cost)) return std::nullopt;
  const absl::StatusOr<Buffer> memory = MapPrivate(bytes);
  if (!memory.ok()) {
    Return(cost);
    return std::nullopt;
  }
  auto release = [budget = shared_from_this(), mapping = memory->owner,
                  cost](const void* /*unused*/) mutable {
    mapping.reset();
    budget->Return(cost);
  };
  return Buffer{memory->view, Owner(nullptr, std::move(release))};
}

}  // namespace paramd::server
