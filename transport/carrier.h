#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "core/view.h"
#include "transport/grpc/frame.h"

namespace paramd::transport {

// Up is from the trainer to the shard.
enum class Direction : std::uint8_t { kUp, kDown };

// Moves the payloads of one direction of a link, on the trainer's side. A Port is its counterpart
// on the shard. Calls come one at a time, and return once they have finished with `parts` or hold
// their owners. `turn` is the frame's place in its pipe's window; see Exchange.
class Carrier {
 public:
  virtual ~Carrier() = default;

  virtual std::size_t frame_bytes() const = 0;

  // Returns the ring slot for the payload of the gather that has `turn`.
  virtual std::uint32_t RingSlot(std::uint32_t /*turn*/) const { return 0; }

  // Puts `parts` where the shard will find them when it gets `request`.
  virtual absl::Status Send(std::span<const Buffer> parts, Frame& request) = 0;

  // Fills `parts` with what the shard delivered for `reply`. The sizes must be equal.
  virtual absl::Status Receive(Frame& reply, std::uint32_t turn, std::span<const Buffer> parts) = 0;

  // Fails a call that waits for the shard, and all later ones. Any thread may call it.
  virtual void Cancel() {}
};

}  // namespace paramd::transport
