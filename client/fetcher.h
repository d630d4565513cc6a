#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "client/cache.h"
#include "client/forecast.h"
#include "client/pace.h"
#include "client/router.h"
#include "client/session.h"
#include "client/standing.h"
#include "client/step_clock.h"
#include "core/mutex.h"

namespace paramd::client {

// Returns the size of the trainer's cache: what `options` asks for, or else the default.
std::size_t CacheBytes(const v1::JobSpec& spec, const JobOptions& options);

// Gets current weights in the cheapest safe way: from the shards' mapping, from the cache, or by a
// gather that also brings what is likely to be wanted next. Thread-safe.
class Fetcher {
 public:
  Fetcher(const v1::JobSpec& spec, Session& session, Router& router, StepClock& clock,
          const JobOptions& options, std::size_t cache_bytes);

  absl::StatusOr<Buffer> Fetch(TensorId tensor, Footing footing, Stream* stream);

  void EndStep();
  // This never waits for a fetch, since a fetch's allocator may be waiting for the caller.
  Traffic traffic() const;

 private:
  struct Wanted {
    TensorId tensor;
    Due due;
  };

  // Copies that one gather fills.
  struct Batch {
    Stream* stream = nullptr;
    std::vector<TensorData> into;
    std::vector<std::shared_ptr<Copy>> copies;
    std::size_t bytes = 0;
  };

  absl::StatusOr<Buffer> FetchAt(const v1::JobView& view, TensorId tensor, Footing footing,
                                 Stream* stream);

  // Finds or requests the tensor's copy, and prefetches the tensors that should follow it.
  absl::StatusOr<std::shared_ptr<Copy>> Request(const v1::JobView& view, TensorId tensor,
                                                Stream* stream);
  std::vector<Wanted> PlanPrefetch(const v1::JobView& view, TensorId tensor, const Stream* stream)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Prefetch(const v1::JobView& view, TensorId in_use, Stream* stream)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<Copy> FindCurrent(const v1::JobView& view, TensorId tensor,
                                    const Stream* stream) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Adds an unfilled copy to the cache and to `batch`. A full cache is an error only for a guess.
  absl::Status Reserve(const v1::JobView& view, Wanted wanted, std::optional<Cache::Guess> guess,
                       Batch& batch) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Gather(const v1::JobView& view, const Batch& batch) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Count(std::uint64_t Traffic::* counter, std::uint64_t amount = 1);

  const v1::JobSpec& spec_;
  Session& session_;
  Router& router_;
  StepClock& clock_;
  const DeviceId device_;
  const Pace pace_;
  const decltype(JobOptions::allocate) allocate_;
  std::vector<std::size_t> bytes_;  // By tensor.
  const bool model_fits_;

  Mutex mutex_;
  Cache cache_ ABSL_GUARDED_BY(mutex_);
  Forecast forecast_ ABSL_GUARDED_BY(mutex_);

  mutable Mutex traffic_mutex_;
  Traffic traffic_ ABSL_GUARDED_BY(traffic_mutex_);
};

}  // namespace paramd::client
