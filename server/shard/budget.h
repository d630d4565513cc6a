#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "core/mutex.h"
#include "core/view.h"

namespace paramd::server {

// Host memory that a shard's copies share, and take only when they need it. Thread-safe.
class Budget : public std::enable_shared_from_this<Budget> {
 public:
  Budget() = default;
  // `on_take` is called after each successful Take, under no lock of the budget's.
  explicit Budget(std::function<void()> on_take) : on_take_(std::move(on_take)) {}

  void set_limit(std::uint64_t bytes);
  std::uint64_t used() const;

  // Returns false, and takes nothing, if the limit would be exceeded.
  bool Take(std::uint64_t bytes);
  // Counts memory that exists already, whatever the limit.
  void Charge(std::uint64_t bytes);
  void Return(std::uint64_t bytes);

  // Returns nothing if the limit would be exceeded. The memory counts until its last owner is gone.
  std::optional<Buffer> Allocate(std::size_t bytes);

 private:
  const std::function<void()> on_take_;
  mutable Mutex mutex_;
  std::uint64_t limit_ ABSL_GUARDED_BY(mutex_) = 0;
  std::uint64_t used_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace paramd::server
