#pragma once

#include <memory>
#include <span>

#include "core/device.h"
#include "transport/grpc/frame.h"

namespace paramd::transport {

// Between memory and the payloads of "grpc" frames, on either side. Host memory is borrowed on
// the way out and copied once on the way in; a GPU's goes through pinned staging. Thread-safe.
class Payloads {
 public:
  explicit Payloads(std::shared_ptr<Device> device)
      : device_(std::move(device)), stream_(device_->NewStream()) {}

  // The parts come to at most kMaxPayloadBytes.
  absl::Status Fill(Payload& payload, std::span<const Buffer> parts);
  // The payload has the parts' size.
  absl::Status Drain(Payload& payload, std::span<const Buffer> parts);
  // All of the payload in one piece. Slices arrive in any sizes, and may split an element.
  absl::StatusOr<Buffer> Stage(Payload& payload);

 private:
  absl::StatusOr<Buffer> Staging(std::size_t bytes);

  const std::shared_ptr<Device> device_;
  const std::unique_ptr<Stream> stream_;
};

}  // namespace paramd::transport
