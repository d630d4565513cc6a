#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <memory>

#include "absl/status/statusor.h"
#include "core/mutex.h"
#include "core/view.h"

namespace paramd {

// An allocator that keeps recently freed buffers. A model asks for the same few sizes over and
// over, and faulting in or pinning fresh pages costs more than filling them. Thread-safe.
class Recycler : public std::enable_shared_from_this<Recycler> {
 public:
  using Source = std::function<absl::StatusOr<Buffer>(std::size_t bytes)>;

  Recycler(Source source, std::size_t max_kept_bytes)
      : source_(std::move(source)), max_kept_bytes_(max_kept_bytes) {}

  absl::StatusOr<Buffer> Allocate(std::size_t bytes);

 private:
  absl::StatusOr<Buffer> Take(std::size_t bytes);
  void Keep(Buffer buffer);

  const Source source_;
  const std::size_t max_kept_bytes_;

  Mutex mutex_;
  std::list<Buffer> newest_first_ ABSL_GUARDED_BY(mutex_);
  std::size_t kept_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace paramd
