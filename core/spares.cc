#include "core/spares.h"

#include "core/status.h"

namespace paramd {

absl::StatusOr<Buffer> Spares::Allocate(std::size_t bytes) {
  ASSIGN_OR_RETURN(Buffer buffer, Take(bytes));
  const View view = buffer.view;
  return Buffer{
      view, Owner(view.KernelArgument(), [self = shared_from_this(), buffer = std::move(buffer)](
                                             void*) mutable { self->Keep(std::move(buffer)); })};
}

absl::StatusOr<Buffer> Spares::Take(std::size_t bytes) {
  {
    const MutexLock lock(mutex_);
    for (auto spare = newest_first_.begin(); spare != newest_first_.end(); ++spare) {
      if (spare->view.size() != bytes) continue;
      Buffer buffer = std::move(*spare);
      newest_first_.erase(spare);
      kept_bytes_ -= bytes;
      return buffer;
    }
  }
  return source_(bytes);
}

void Spares::Keep(Buffer buffer) {
  if (buffer.view.size() > max_kept_bytes_) return;
  std::list<Buffer> dropped;  // These are freed after the lock is released.
  const MutexLock lock(mutex_);
  kept_bytes_ += buffer.view.size();
  newest_first_.push_front(std::move(buffer));
  while (kept_bytes_ > max_kept_bytes_) {
    kept_bytes_ -= newest_first_.back().view.size();
    dropped.splice(dropped.end(), newest_first_, std::prev(newest_first_.end()));
  }
}

}  // namespace paramd
