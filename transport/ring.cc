#include "transport/ring.h"

#include "core/text.h"
#include "transport/packing.h"

namespace paramd::transport {

absl::StatusOr<View> Ring::CheckedSlot(std::uint32_t slot, std::size_t bytes) const {
  if (slot < shape.slots() && bytes <= shape.slot_bytes) return Slot(slot, bytes);
  return InvalidArgument("the ring has ", shape.slots(), " slots of ",
                         FormatBytes(shape.slot_bytes), ", and none for ", bytes, " bytes in slot ",
                         slot);
}

absl::Status RingCarrier::Send(std::span<const Buffer> parts, Frame& request) {
  const auto slot = static_cast<std::uint32_t>(uploads_++ % ring_.shape.up_slots);
  request.header.set_ring_slot(slot);
  return Pack(*stream_, parts, ring_.Slot(slot, TotalBytes(parts)));
}

absl::Status RingCarrier::Receive(Frame& /*reply*/, std::uint32_t turn,
                                  std::span<const Buffer> parts) {
  return Unpack(*stream_, ring_.Slot(RingSlot(turn), TotalBytes(parts)), parts);
}

absl::StatusOr<Buffer> RingPort::Receive(Frame& request, std::size_t bytes) {
  if (request.payload.size() > 0) return InvalidArgument("this stream's payloads go in its ring");
  ASSIGN_OR_RETURN(const View slot, ring_.CheckedSlot(request.header.ring_slot(), bytes));
  return Buffer{slot, ring_.memory.owner};
}

absl::Status RingPort::Deliver(const Frame& request, std::span<const Buffer> parts,
                               Frame& /*reply*/) {
  ASSIGN_OR_RETURN(const View slot,
                   ring_.CheckedSlot(request.header.ring_slot(), TotalBytes(parts)));
  return Pack(*stream_, parts, slot);
}

}  // namespace paramd::transport
