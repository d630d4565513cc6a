#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "transport/kind.h"

namespace paramd::transport {

// The payload bytes that a shard has moved, by transport. Thread-safe.
class TrafficMeter {
 public:
  struct Bytes {
    std::atomic<std::uint64_t> received = 0;
    std::atomic<std::uint64_t> sent = 0;
  };

  Bytes& operator[](Kind kind) { return bytes_.at(static_cast<std::size_t>(kind)); }

 private:
  std::array<Bytes, kKindNames.size()> bytes_;
};

}  // namespace paramd::transport
