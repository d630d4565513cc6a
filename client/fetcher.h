#pragma once

#include <memory>
#include <vector>

#include "client/cache.h"
#include "client/forecast.h"
#include "client/router.h"
#include "client/session.h"
#include "core/mutex.h"

namespace paramd::client {

// Gets current weights the cheapest safe way: on the shards' mapping, from the cache, or by a
// gather that also brings what is likely to be wanted next. Thread-safe.
class Fetcher {
 public:
  Fetcher(const v1::JobSpec& spec, Session& session, Router& router, std::shared_ptr<Device> device,
          std::size_t cache_bytes);

  // `holds_step` says that no step can commit before this trainer finishes its slot.
  absl::StatusOr<Buffer> Fetch(TensorId tensor, bool holds_step, Stream* stream);

  void EndStep();
  Traffic traffic() const;

 private:
  absl::StatusOr<Buffer> FetchAt(const v1::JobView& view, TensorId tensor, bool holds_step,
                                 Stream* stream);

  // Finds or requests the tensor's copy, and requests those that should follow it.
  absl::StatusOr<std::shared_ptr<Copy>> Request(const v1::JobView& view, TensorId tensor,
                                                Stream* stream);
  std::vector<TensorId> PlanPrefetch(const v1::JobView& view, TensorId tensor)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<Copy> FindCurrent(const v1::JobView& view, TensorId tensor)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // One gather for all of `tensors`. Returns the last one's copy.
  absl::StatusOr<std::shared_ptr<Copy>> Gather(const v1::JobView& view,
                                               std::span<const TensorId> tensors, Stream* stream)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Buffer> MemoryFor(TensorId tensor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const v1::JobSpec& spec_;
  Session& session_;
  Router& router_;
  const std::shared_ptr<Device> device_;
  std::vector<std::size_t> bytes_;  // By tensor.

  mutable Mutex mutex_;
  Cache cache_ ABSL_GUARDED_BY(mutex_);
  Forecast forecast_ ABSL_GUARDED_BY(mutex_);
  Traffic traffic_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace paramd::client
