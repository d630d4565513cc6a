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
  // The shard may leave this many of the latest uploads in their slots after it has answered them.
  std::uint32_t deferred = 0;

  // How many uploads may be unanswered.
  constexpr std::uint32_t up_window() const { return up_slots - deferred; }
  constexpr std::uint32_t slots() const { return up_slots + down_slots; }
  constexpr std::size_t bytes() const { return slots() * slot_bytes; }
};

struct Ring {
  RingShape shape;
  Buffer memory;

  View Slot(std::uint32_t slot, std::size_t bytes) const {
    return memory.view.Slice(slot * shape.slot_bytes, bytes);
  }
  // Like Slot, but validates the arguments, which came from a peer.
  absl::StatusOr<View> CheckedSlot(std::uint32_t slot, std::size_t bytes) const;
};

class RingCarrier : public Carrier {
 public:
  RingCarrier(Ring ring, Device& device) : ring_(std::move(ring)), stream_(device.NewStream()) {}

  std::size_t frame_bytes() const override { return ring_.shape.slot_bytes; }
  std::uint32_t RingSlot(std::uint32_t turn) const override { return ring_.shape.up_slots + turn; }
  absl::Status Send(std::span<const Buffer> parts, Frame& request) override;
  absl::Status Receive(Frame& reply, std::uint32_t turn, std::span<const Buffer> parts) override;

 private:
  const Ring ring_;
  const std::unique_ptr<Stream> stream_;
  std::uint64_t uploads_ = 0;  // They take the slots in turn.
};

class RingPort : public Port {
 public:
  RingPort(Ring ring, Device& device) : ring_(std::move(ring)), stream_(device.NewStream()) {}

  std::size_t frame_bytes() const override { return ring_.shape.slot_bytes; }
  std::uint32_t deferred_uploads() const override { return ring_.shape.deferred; }
  absl::StatusOr<Buffer> Receive(Frame& request, std::size_t bytes) override;
  absl::Status Deliver(const Frame& request, std::span<const Buffer> parts, Frame& reply) override;

 protected:
  const Ring& ring() const { return ring_; }

 private:
  const Ring ring_;
  const std::unique_ptr<Stream> stream_;
};

}  // namespace paramd::transport
