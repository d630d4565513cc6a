#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "client/forecast.h"
#include "client/waiter.h"
#include "core/device.h"
#include "core/spec.h"

namespace paramd::client {

// A private copy of one weight, which may still be on its way.
struct Copy {
  Buffer memory;
  std::uint64_t version = 0;
  // Only this stream may use the copy, since its allocation and refills are ordered after no other.
  const Stream* stream = nullptr;
  Pending arrival;
  // The links hold the memory through this until the copying is done. It is emptied once `stream`
  // waits for the copying, or a trainer that runs ahead of its GPU would free nothing.
  std::weak_ptr<Owner> hold;
  // True once it is known that no update changes the weight while it is being copied, and that
  // work on `stream` comes after the copying.
  std::atomic<bool> whole = false;
};

// Holds copies up to a total size. The copy that is due last is evicted first, unless one is long
// overdue. A copy that is in use outlives its eviction. No copy counts as more than half of the
// capacity, so there is always room for the weight in use and the next. Not thread-safe.
class Cache {
 public:
  explicit Cache(std::size_t capacity_bytes) : capacity_bytes_(capacity_bytes) {}

  std::size_t capacity_bytes() const { return capacity_bytes_; }

  // Returns null if the tensor has no copy.
  std::shared_ptr<Copy> Find(TensorId tensor) const;

  // Removes the tensor's copy, and returns it if there was one.
  std::shared_ptr<Copy> Take(TensorId tensor);

  // Does nothing if the tensor has no copy.
  void Reschedule(TensorId tensor, Due due);

  // A prefetch, which is made while `in_use` is the weight that was fetched last.
  struct Guess {
    Due due;
    TensorId in_use;
  };

  // Evicts until `bytes` more fit, and returns whether they do. A guess evicts neither the copy in
  // use nor one that is due sooner.
  bool MakeRoom(std::size_t bytes, Due now, std::optional<Guess> guess);

  // Evicts every spent copy except that of `spared`; see Forecast::kSpent.
  void DropSpent(TensorId spared);

  // The tensor must have no copy in the cache. A copy that does not fit is not kept.
  void Insert(TensorId tensor, std::shared_ptr<Copy> copy, Due due);

 private:
  struct Entry {
    std::shared_ptr<Copy> copy;
    Due due;
  };

  std::size_t Charge(std::size_t bytes) const;
  bool IsLarge(std::size_t bytes) const { return bytes > capacity_bytes_ / 4; }

  const std::size_t capacity_bytes_;
  std::size_t bytes_ = 0;
  absl::flat_hash_map<TensorId, Entry> entries_;
  std::set<std::pair<Due, TensorId>> schedule_;
};

}  // namespace paramd::client
