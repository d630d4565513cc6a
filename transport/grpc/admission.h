#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include "core/status.h"

namespace paramd::transport {

// Bounds the calls that a daemon serves at once, since each has threads and buffers. Thread-safe.
class Admission {
 public:
  static constexpr std::size_t kDefaultLimit = 16'384;

  explicit Admission(std::size_t limit = kDefaultLimit) : limit_(limit) {}

  // The call counts for as long as the result lives.
  absl::StatusOr<std::shared_ptr<void>> Admit() {
    const std::size_t before = open_++;
    std::shared_ptr<void> ticket(nullptr, [this](void* /*unused*/) { --open_; });
    if (before < limit_) return ticket;
    return ResourceExhausted("the daemon has ", limit_,
                             " connections already; see --max-connections");
  }

 private:
  const std::size_t limit_;
  std::atomic<std::size_t> open_ = 0;
};

}  // namespace paramd::transport
