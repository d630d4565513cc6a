#include "core/recycler.h"

#include "core/status.h"

namespace paramd {

absl::StatusOr<Buffer> Recycler::Allocate(std::size_t bytes) {
  ASSIGN_OR_RETURN(Buffer buffer, Take(bytes));
  const View view = buffer.view;
  return Buffer{
      view, Owner(view.KernelArgument(), [self = shared_from_this(), buffer = std::move(buffer)](
                                             void*) mutable { self->Keep(std::move(buffer)); })};
}

absl::StatusOr<Buffer> Recycler::Take(std::size_t bytes) {
  {
    const MutexLock lock(mutex_);
    for (auto kept = newest_first_.begin(); kept != newest_first_.end(); ++kept) {
      if (kept->view.size() != bytes) continue;
      Buffer buffer = std::move(*kept);
      newest_first_.erase(kept);
      kept_bytes_ -= bytes;
      return buffer;
    }
  }
  return source_(bytes);
}

void Recycler::Keep(Buffer buffer) {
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
