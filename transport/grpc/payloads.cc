#include "transport/grpc/payloads.h"

#include <algorithm>

#include "core/status.h"
#include "kernels/cpu/copy.h"
#include "transport/packing.h"

namespace paramd::transport {
namespace {

bool OnHost(std::span<const Buffer> parts) {
  return std::ranges::all_of(parts, [](const Buffer& part) { return part.view.on_host(); });
}

}  // namespace

absl::Status Payloads::Fill(Payload& payload, std::span<const Buffer> parts) {
  if (OnHost(parts)) {
    for (const Buffer& part : parts) payload.Borrow(part);
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const Buffer staged, Staging(TotalBytes(parts)));
  RETURN_IF_ERROR(Pack(*stream_, parts, staged.view));
  payload.Borrow(staged);
  return absl::OkStatus();
}

absl::Status Payloads::Drain(Payload& payload, std::span<const Buffer> parts) {
  if (OnHost(parts)) {
    for (const Buffer& part : parts) {
      std::byte* to = part.view.HostBytes().data();
      const Payload bytes = payload.Split(part.view.size());
      for (const grpc::Slice& slice : bytes.slices()) {
        kernels::cpu::CopyPastCache(to, std::as_bytes(std::span(slice.begin(), slice.size())));
        to += slice.size();
      }
    }
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const Buffer staged, Stage(payload));
  return Unpack(*stream_, staged.view, parts);
}

absl::StatusOr<Buffer> Payloads::Stage(Payload& payload) {
  ASSIGN_OR_RETURN(Buffer staged, Staging(payload.size()));
  payload.Take(staged.view.HostBytes());
  return staged;
}

absl::StatusOr<Buffer> Payloads::Staging(std::size_t bytes) {
  // Always asking for the same size lets the device reuse a freed buffer.
  ASSIGN_OR_RETURN(const Buffer whole, device_->AllocateStaging(kMaxPayloadBytes));
  return whole.Slice(0, bytes);
}

}  // namespace paramd::transport
