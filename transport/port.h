// The shard's half of a transport.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "core/gpu.h"
#include "core/status.h"
#include "transport/grpc/frame.h"
#include "transport/kind.h"

namespace paramd::transport {

// Moves the payloads of the streams that opened or joined it. Thread-safe.
class Port {
 public:
  // Whether the trainer that made the request has gone.
  using Gone = std::function<bool()>;

  virtual ~Port() = default;

  // The largest payload.
  virtual std::size_t frame_bytes() const = 0;

  // How many of a stream's latest payloads may still be in use after they have been answered.
  virtual std::uint32_t deferred_uploads() const { return 0; }

  // Returns the payload of `request`, in contiguous, aligned memory that the shard's kernels can
  // use.
  virtual absl::StatusOr<Buffer> Receive(Frame& request, std::size_t bytes) = 0;

  // Puts `parts` where the trainer will find them when it gets `reply`.
  virtual absl::Status Deliver(const Frame& request, std::span<const Buffer> parts,
                               Frame& reply) = 0;

  // The requests of shard.proto that only some transports have.
  virtual absl::Status Accept(const Gone& /*gone*/) {
    return FailedPrecondition("no offer is open on this stream");
  }
  virtual absl::Status Move(const v1::FrameHeader& /*request*/, const Gone& /*gone*/) {
    return FailedPrecondition("this stream has no communicator");
  }

  Kind kind = Kind::kGrpc;  // The registry sets it before any stream uses the port.
};

// A function that takes `result` puts its transport's offer there.
using OpenedPort = absl::StatusOr<std::shared_ptr<Port>>;
OpenedPort OpenGrpcPort(std::shared_ptr<Device> device);
OpenedPort OpenLocalPort(Kind kind, Device& device, const Arena& weights,
                         std::size_t wanted_slot_bytes, const std::filesystem::path& socket_dir,
                         v1::FrameHeader::Result& result);
OpenedPort OpenNcclPort(Gpu& gpu, v1::FrameHeader::Result& result);

}  // namespace paramd::transport
