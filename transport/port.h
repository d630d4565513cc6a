// The shard's half of a transport.
#pragma once

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "transport/grpc/frame.h"
#include "transport/host.h"

namespace paramd::transport {

// Finds the payloads of one stream's scatters and writes.
class Port {
 public:
  virtual ~Port() = default;

  // The `bytes` that came with `frame`, contiguous and aligned. Good until the next call.
  virtual absl::StatusOr<View> Receive(Frame& frame, std::size_t bytes) = 0;

  // The second step of opening, for transports that have one.
  virtual absl::Status Accept() { return FailedPrecondition("no offer was made on this stream"); }
};

std::unique_ptr<Port> OpenGrpcPort();

// Puts its offer into `result`.
absl::StatusOr<std::unique_ptr<Port>> OpenShmPort(const Arena& weights,
                                                  v1::FrameHeader::Result& result);

}  // namespace paramd::transport
