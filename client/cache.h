#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "client/waiter.h"
#include "core/spec.h"
#include "core/view.h"

namespace paramd::client {

// A private copy of one weight, which may still be on its way.
struct Copy {
  Buffer memory;
  std::uint64_t version = 0;
  Pending arrival;
  // It is known that no update tore it.
  std::atomic<bool> whole = false;
};

// The most recently used copies, up to a number of bytes. A copy that is in use outlives its
// eviction. Not thread-safe.
class Cache {
 public:
  explicit Cache(std::size_t capacity_bytes) : capacity_bytes_(capacity_bytes) {}

  std::size_t capacity_bytes() const { return capacity_bytes_; }

  // Null unless there is a copy of `oldest_version` or later. Counts as a use.
  std::shared_ptr<Copy> Find(TensorId tensor, std::uint64_t oldest_version);

  // Removes the tensor's copy, and returns it if there was one.
  std::shared_ptr<Copy> Take(TensorId tensor);

  // Evicts until `bytes` more would fit, unless they never could.
  void MakeRoom(std::size_t bytes);

  // Follows Take and MakeRoom. A copy that does not fit is not kept.
  void Insert(TensorId tensor, std::shared_ptr<Copy> copy);

 private:
  struct Entry {
    TensorId tensor;
    std::shared_ptr<Copy> copy;
  };

  const std::size_t capacity_bytes_;
  std::size_t bytes_ = 0;
  std::list<Entry> newest_first_;
  absl::flat_hash_map<TensorId, std::list<Entry>::iterator> index_;
};

}  // namespace paramd::client
