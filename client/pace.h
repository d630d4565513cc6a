#pragma once

#include <cstddef>
#include <cstdint>

#include "core/view.h"
#include "paramd/v1/job.pb.h"

namespace paramd::client {

// Returns the size of all the weights, each in its own dtype.
std::size_t ModelBytes(const v1::JobSpec& spec);

// How much a trainer moves at once, and how far it runs ahead.
struct Pace {
  static Pace For(const v1::JobSpec& spec, DeviceId device, std::size_t shards,
                  std::size_t trainers);

  // Small tensors travel together until they come to this much.
  std::size_t batch_bytes;
  // Weights are requested this far ahead, within half the cache.
  std::size_t lookahead_bytes;
  // Backward waits while more than this many bytes of gradients are in flight.
  std::size_t unacknowledged_bytes;
  // The size of frame to ask each shard for.
  std::size_t frame_bytes = 0;
};

}  // namespace paramd::client
