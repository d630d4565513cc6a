// Both halves of the transports whose payloads pass through a ring: slots of memory that belong to
// one trainer. A stalled trainer can therefore overwrite only its own frames, which are fenced.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/device.h"
#include "transport/carrier.h"
#include "transport/port.h"

namespace paramd::transport {

struct RingShape {
  std::size_t slot_bytes;
  std::uint32_t up_slots;    // For scatters and writes. They come first.
  std::uint32_t down_slots;  // For gathers.

  constexpr std::uint32_t slots() const { return up_slots + down_slots; }
  constexpr std::size_t bytes() const { return slots() * slot_bytes; }
  constexpr RingShape WithSlotsOf(std::size_t size) const { return {size, up_slots, down_slots}; }
};

// The slots are large because each costs a round trip, in which a GPU could move tens of MiB.
inline constexpr RingShape kGpuRing{.slot_bytes = 32 * kMiB, .up_slots = 2, .down_slots = 2};

struct Ring {
  RingShape shape;
  Buffer memory;

  View Slot(std::uint32_t slot, std::size_t bytes) const {
    return memory.view.Slice(slot * shape.slot_bytes, bytes);
  }
  // Like Slot, but validates the arguments, which came from a peer.
  absl::StatusOr<View> CheckedSlot(std::uint32_t slot, std::size_t bytes) const;
};

// The ring is zeroed, since a peer can read it and the memory may have held another job.
absl::StatusOr<Ring> AllocateGpuRing(Device& gpu, RingShape shape = kGpuRing);

class RingCarrier : public Carrier {
 public:
  RingCarrier(Ring ring, Direction direction, Device& device)
      : ring_(std::move(ring)), direction_(direction), stream_(device.NewStream()) {}

  std::size_t frame_bytes() const override { return ring_.shape.slot_bytes; }
  std::uint32_t RingSlot(std::uint32_t turn) const override;
  absl::Status Send(std::span<const Buffer> parts, std::uint32_t turn, Frame& request) override;
  absl::Status Receive(Frame& reply, std::uint32_t turn, std::span<const Buffer> parts) override;

 private:
  const Ring ring_;
  const Direction direction_;
  const std::unique_ptr<Stream> stream_;
};

class RingPort : public Port {
 public:
  RingPort(Ring ring, Device& device) : ring_(std::move(ring)), stream_(device.NewStream()) {}

  std::size_t frame_bytes() const override { return ring_.shape.slot_bytes; }
  absl::StatusOr<Buffer> Receive(Frame& request, std::size_t bytes) override;
  absl::Status Deliver(const Frame& request, std::span<const Buffer> parts, Frame& reply) override;

 protected:
  const Ring& ring() const { return ring_; }

 private:
  const Ring ring_;
  const std::unique_ptr<Stream> stream_;
};

}  // namespace paramd::transport
