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
  struct Wanted {
    TensorId tensor;
    Due due;
  };

  // Copies that one gather fills.
  struct Batch {
    std::vector<TensorData> into;
    std::vector<std::shared_ptr<Copy>> copies;
    std::size_t bytes = 0;
  };

  absl::StatusOr<Buffer> FetchAt(const v1::JobView& view, TensorId tensor, bool holds_step,
                                 Stream* stream);

  // Finds or requests the tensor's copy, and requests those that should follow it.
  absl::StatusOr<std::shared_ptr<Copy>> Request(const v1::JobView& view, TensorId tensor,
                                                Stream* stream);
  std::vector<Wanted> PlanPrefetch(const v1::JobView& view, TensorId tensor)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Prefetch(const v1::JobView& view, const std::vector<Wanted>& wanted, Stream* stream)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<Copy> FindCurrent(const v1::JobView& view, TensorId tensor) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Adds an unfilled copy to the cache and to `batch`. Only a guess fails for want of room.
  absl::Status Reserve(const v1::JobView& view, Wanted wanted, bool is_guess, Batch& batch)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Gather(const v1::JobView& view, const Batch& batch, Stream* stream)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const v1::JobSpec& spec_;
  Session& session_;
  Router& router_;
  const std::shared_ptr<Device> device_;
  std::vector<std::size_t> bytes_;  // By tensor.
  bool model_fits_ = false;

  mutable Mutex mutex_;
  Cache cache_ ABSL_GUARDED_BY(mutex_);
  Forecast forecast_ ABSL_GUARDED_BY(mutex_);
  Traffic traffic_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace paramd::client
