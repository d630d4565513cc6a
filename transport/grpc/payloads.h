#pragma once

#include <memory>
#include <span>

#include "core/device.h"
#include "transport/grpc/frame.h"

namespace paramd::transport {

// Moves bytes between memory and the payloads of "grpc" frames, on either side. Host memory is
// borrowed on the way out and copied once on the way in. GPU memory goes through pinned staging.
// Thread-safe.
class Payloads {
 public:
  explicit Payloads(std::shared_ptr<Device> device)
      : device_(std::move(device)), stream_(device_->NewStream()) {}

  // Appends the parts to the payload. Together they must not exceed kMaxPayloadBytes.
  absl::Status Fill(Payload& payload, std::span<const Buffer> parts);
  // Moves the payload into the parts, which must have the same total size.
  absl::Status Drain(Payload& payload, std::span<const Buffer> parts);
  // Moves the payload into one contiguous buffer, since its slices may split an element.
  absl::StatusOr<Buffer> Stage(Payload& payload);

 private:
  absl::StatusOr<Buffer> Staging(std::size_t bytes);

  const std::shared_ptr<Device> device_;
  const std::unique_ptr<Stream> stream_;
};

}  // namespace paramd::transport
