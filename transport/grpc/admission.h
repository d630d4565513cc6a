#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include "core/headroom.h"
#include "core/status.h"

namespace paramd::transport {

// Bounds the calls that a daemon serves at once, since each has threads and buffers. A call counts
// for as long as its ticket lives. Thread-safe.
class Admission {
 public:
  using Ticket = std::shared_ptr<void>;

  static constexpr std::size_t kDefaultLimit = 16'384;

  explicit Admission(std::size_t limit = kDefaultLimit) : limit_(limit) {}

  absl::StatusOr<Ticket> AdmitStream() {
    RETURN_IF_ERROR(CheckRoomForStream());
    return AdmitBelow(limit_);
  }

  // A one-shot call may use the reserve, so that a full daemon can still be managed.
  absl::StatusOr<Ticket> AdmitCall() { return AdmitBelow(limit_ + kReservedCalls); }

 private:
  static constexpr std::size_t kReservedCalls = 16;

  absl::StatusOr<Ticket> AdmitBelow(std::size_t bound) {
    const std::size_t before = open_++;
    Ticket ticket(nullptr, [this](void* /*unused*/) { --open_; });
    if (before < bound) return ticket;
    return ResourceExhausted("the daemon has ", limit_,
                             " connections already; see --max-connections");
  }

  const std::size_t limit_;
  std::atomic<std::size_t> open_ = 0;
};

}  // namespace paramd::transport
