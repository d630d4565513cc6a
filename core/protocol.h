// What daemons and trainers of different releases must have in common.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "core/status.h"

namespace paramd {

// Raise this for any change that an older peer would misread. That includes Placement, since over
// shm a trainer reads at offsets that it computes itself.
inline constexpr std::uint32_t kProtocol = 3;

// Refuses a peer with a newer protocol. A `protocol` of 0 means 1.
inline absl::Status CheckProtocol(std::uint32_t protocol, const char* peer) {
  if (protocol <= kProtocol) return absl::OkStatus();
  return InvalidArgument("this ", peer, " speaks protocol ", protocol,
                         ", but the coordinator only ", kProtocol, "; upgrade shard 0 first");
}

}  // namespace paramd
