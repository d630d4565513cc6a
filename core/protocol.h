// What daemons and trainers of different releases must have in common.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "core/status.h"

namespace paramd {

// Raised by any change that an older peer would misread, one to Placement above all: over shm, a
// trainer reads at offsets that it works out for itself.
inline constexpr std::uint32_t kProtocol = 2;

// 0 stands for 1.
inline absl::Status CheckProtocol(std::uint32_t protocol, const char* peer) {
  if (protocol <= kProtocol) return absl::OkStatus();
  return InvalidArgument("this ", peer, " speaks protocol ", protocol,
                         ", but the coordinator only ", kProtocol, "; upgrade shard 0 first");
}

}  // namespace paramd
