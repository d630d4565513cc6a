#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/job.h"
#include "client/pace.h"
#include "client/waiter.h"
#include "core/mutex.h"
#include "core/placement.h"
#include "transport/link.h"

namespace paramd::client {

// Turns requests for whole tensors into requests for pieces, one for each shard involved. The
// tensors must be valid, and the memory must have the right size. Thread-safe.
class Router {
 public:
  static absl::StatusOr<std::unique_ptr<Router>> Connect(const v1::JobSpec& spec,
                                                         const std::vector<std::string>& addresses,
                                                         const std::string& transport,
                                                         const transport::Caller& caller,
                                                         const Pace& pace);

  Pending Gather(const v1::Stamp& stamp, std::span<const TensorData> into, const Event& ready);
  // Gathers weights by Link::Pull.
  Pending Pull(const v1::Stamp& stamp, std::span<const TensorData> into, const Event& ready);
  Pending Write(const v1::Stamp& stamp, std::span<const TensorData> values);

  // Also adds the number of chunks for each shard to `chunk_counts`.
  Pending Scatter(const v1::Stamp& stamp, std::uint32_t slot, std::span<const TensorData> gradients,
                  const Event& ready, std::span<std::uint64_t> chunk_counts);

  // Succeeds if the tensor is at the stamp's version on every shard, and has not moved past it.
  Pending Confirm(const v1::Stamp& stamp, TensorId tensor);
  // Waits until the tensor has reached the stamp's version, which usually needs no message.
  Pending AwaitVersion(const v1::Stamp& stamp, TensorId tensor);

  // Returns the shards' own copy of the weight as one range of addresses, if all of it lies on
  // `device`, which must be the trainer's, and can be mapped.
  std::optional<Buffer> Mapped(TensorId tensor, DeviceId device);

  void Cancel() {
    for (const auto& link : links_) link->Cancel();
  }

  std::size_t shard_count() const { return links_.size(); }
  const Pace& pace() const { return pace_; }
  std::vector<v1::Route> routes() const;

 private:
  Router(const v1::JobSpec& spec, std::uint32_t shard_count, const Pace& pace);

  // Calls `send` for each shard, and each part, that `tensors` have pieces for.
  template <typename Send>
  Pending ForEachShard(std::span<const TensorData> tensors, const Send& send);

  std::optional<Buffer> Map(TensorId tensor, DeviceId device) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const v1::JobSpec& spec_;
  const Placement placement_;
  const Pace pace_;
  std::vector<std::unique_ptr<transport::Link>> links_;

  Mutex mutex_;
  std::map<TensorId, std::optional<Buffer>> mappings_ ABSL_GUARDED_BY(mutex_);
  std::size_t mapped_ranges_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace paramd::client
