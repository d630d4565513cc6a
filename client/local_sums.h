#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "client/job.h"
#include "core/device.h"

namespace paramd::client {

// Adds up a slot's gradients of each tensor, so that one sum crosses the network instead of one
// gradient for each micro-batch. It adds as a shard does, in float32 and in the order given.
//
// Each tensor is expected to get as many gradients as in the last slot that had it. Its sum is sent
// with the last of them, while backward still runs. A wrong guess only costs time. Not thread-safe.
class LocalSums {
 public:
  // Add waits if more than `backlog_bytes` of gradients are queued on streams.
  LocalSums(std::shared_ptr<Device> device, std::size_t capacity_bytes, std::size_t backlog_bytes);
  LocalSums(const LocalSums&) = delete;
  LocalSums& operator=(const LocalSums&) = delete;
  ~LocalSums();

  // Returns what to send now: the gradient itself, a sum that it completes, or nothing. The result
  // is ready on `stream`, or at once if that is null.
  absl::StatusOr<std::optional<TensorData>> Add(TensorData gradient, Stream* stream);

  // Ends the slot. Returns the sums that got fewer gradients than expected, ready at once.
  absl::StatusOr<std::vector<TensorData>> TakeRest();

  // Drops the slot's sums.
  void Clear();

 private:
  struct Sum {
    std::uint64_t expected = 0;
    std::uint64_t seen = 0;
    bool is_unsent = false;  // `memory` has gradients that have not been sent.
    Buffer memory;           // Kept from slot to slot.
    Event ready;
  };

  // A gradient that a stream may still read.
  struct Addend {
    Buffer memory;
    Event added;
  };

  // Drops the addends that have been added, and waits for more until at most `bytes` are left.
  absl::Status ReleaseAddends(std::size_t bytes);
  // Gives `sum` memory if it has none. Returns false if there is no room, or a transfer still reads
  // it.
  bool Provide(Sum& sum, std::size_t bytes);

  const std::shared_ptr<Device> device_;
  const std::size_t capacity_bytes_;
  const std::size_t backlog_bytes_;
  std::size_t free_bytes_;
  std::unique_ptr<Stream> own_stream_;
  absl::flat_hash_map<TensorId, Sum> sums_;
  std::deque<Addend> addends_;
  std::size_t addend_bytes_ = 0;
};

}  // namespace paramd::client
