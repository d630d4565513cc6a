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
  // The only one that may use it: its allocator, and a refill, order themselves after no other.
  const Stream* stream = nullptr;
  Pending arrival;
  // It is known that no update tore it.
  std::atomic<bool> whole = false;
};

// Copies up to a number of bytes. The one that is due last is evicted first, unless one is long
// overdue. A copy that is in use outlives its eviction. Not thread-safe.
class Cache {
 public:
  explicit Cache(std::size_t capacity_bytes) : capacity_bytes_(capacity_bytes) {}

  std::size_t capacity_bytes() const { return capacity_bytes_; }

  // Null if there is none.
  std::shared_ptr<Copy> Find(TensorId tensor) const;

  // Removes the tensor's copy, and returns it if there was one.
  std::shared_ptr<Copy> Take(TensorId tensor);

  // Does nothing if the tensor has no copy.
  void Reschedule(TensorId tensor, Due due);

  // Evicts until `bytes` more fit, and says whether they do. Room for a guess, which is due at
  // `guess_due`, is not taken from what is wanted sooner, nor from what is dear to fetch again.
  bool MakeRoom(std::size_t bytes, Due now, std::optional<Due> guess_due);

  // Evicts every spent copy but `spared`.
  void DropSpent(TensorId spared);

  // Follows Take. A copy that does not fit is not kept.
  void Insert(TensorId tensor, std::shared_ptr<Copy> copy, Due due);

 private:
  struct Entry {
    std::shared_ptr<Copy> copy;
    Due due;
  };

  const std::size_t capacity_bytes_;
  std::size_t bytes_ = 0;
  absl::flat_hash_map<TensorId, Entry> entries_;
  std::set<std::pair<Due, TensorId>> schedule_;
};

}  // namespace paramd::client
