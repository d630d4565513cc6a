#pragma once

#include <cstddef>

#include "core/limits.h"
#include "core/view.h"

namespace paramd::client {

// How much a trainer moves at once, and how far it runs ahead.
struct Pace {
  // Small tensors travel together until they come to this much.
  std::size_t batch_bytes;
  // Weights are requested this far ahead, within half the cache.
  std::size_t lookahead_bytes;
  // Backward waits rather than pile up more gradients than this.
  std::size_t unacknowledged_bytes;
};

// The host's figures keep little memory in flight. A GPU's trainer queues kernels several layers
// ahead of the one that runs, and must not be held back to it.
constexpr Pace PaceOn(DeviceId device) {
  if (device.kind == DeviceId::Kind::kHost) return {2 * kMiB, 16 * kMiB, 32 * kMiB};
  return {16 * kMiB, 512 * kMiB, 512 * kMiB};
}

}  // namespace paramd::client
