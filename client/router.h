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

  // Has the daemons on this trainer's node relay the other shards, as far as they can. Those are
  // the ones that share memory with it, or whose entry in `nodes` is `own_node`. It fails only if
  // it is interrupted, and must come before any request.
  absl::Status UseRelays(const std::vector<std::string>& addresses,
                         const std::vector<std::string>& nodes, const std::string& own_node,
                         const std::string& transport, transport::Caller caller);

  Pending Gather(const v1::Stamp& stamp, std::span<const TensorData> into, const Event& ready);
  // Gathers weights by Link::Pull.
  Pending Pull(const v1::Stamp& stamp, std::span<const TensorData> into, const Event& ready);
  Pending Write(const v1::Stamp& stamp, std::span<const TensorData> values);

  // Also adds the number of chunks for each shard to `chunk_counts`.
  Pending Scatter(const v1::Stamp& stamp, std::uint32_t slot, std::span<const TensorData> gradients,
                  const Event& ready, std::span<std::uint64_t> chunk_counts);

  // Succeeds if the tensor is at the stamp's version on every shard, and has not moved past it.
  Pending Confirm(const v1::Stamp& stamp, TensorId tensor);
  // Waits until the tensor has reached the stamp's version, which usually needs no message. If it
  // `is_constant`, only a relay can lack it.
  Pending AwaitVersion(const v1::Stamp& stamp, TensorId tensor, bool is_constant);
  // Whether a shard of the tensor has yet to say that its update to the stamp's version has ended.
  // A relay never counts, since its own wait is mostly for the network.
  bool MayBeUpdating(const v1::Stamp& stamp, TensorId tensor) const;

  // Returns the shards' own copy of the weight as one range of addresses, if all of it lies on
  // `device`, which must be the trainer's, and can be mapped.
  std::optional<Buffer> Mapped(TensorId tensor, DeviceId device);

  void Cancel() {
    for (const Way& way : ways_) {
      way.direct->Cancel();
      way.nearest().Cancel();
    }
  }

  std::size_t shard_count() const { return ways_.size(); }
  const Pace& pace() const { return pace_; }
  std::vector<v1::Route> routes() const;
  bool uses_relays() const;
  // Fails with UNAVAILABLE if one of them has ended.
  absl::Status CheckRelays() const;
  // Whether gradients leave this process for some shard in another way than by shared memory.
  bool scatters_over_network() const;

 private:
  // A relay carries what each step needs: Pull, Confirm, Scatter and the mapping.
  struct Way {
    std::unique_ptr<transport::Link> direct;
    std::unique_ptr<transport::Link> relayed;
    v1::Route route;

    transport::Link& nearest() const { return relayed ? *relayed : *direct; }
  };

  Router(const v1::JobSpec& spec, std::uint32_t shard_count, const Pace& pace);

  // Calls `send` for each shard, and each part, that `tensors` have pieces for.
  template <typename Send>
  Pending ForEachShard(std::span<const TensorData> tensors, const Send& send);

  std::optional<Buffer> Map(TensorId tensor, DeviceId device) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const v1::JobSpec& spec_;
  const Placement placement_;
  const Pace pace_;
  std::vector<Way> ways_;  // By shard.

  Mutex mutex_;
  std::map<TensorId, std::optional<Buffer>> mappings_ ABSL_GUARDED_BY(mutex_);
  std::size_t mapped_ranges_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace paramd::client
