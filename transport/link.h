// The trainer's half of a transport.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/device.h"
#include "core/placement.h"
#include "paramd/v1/admin.pb.h"
#include "transport/completion.h"
#include "transport/security/credentials.h"

namespace paramd::transport {

using GradientsBySlot = std::map<std::uint32_t, std::uint32_t>;

// The trainer's memory for the whole of one piece. A relay's sum is one chunk, as a piece of its
// own.
struct Transfer {
  const Piece* piece = nullptr;  // The piece's placement must outlive the link.
  v1::DType dtype = v1::F32;
  Buffer memory;
  std::optional<StateShare> share{};  // For a state, which bytes take the place of the elements.
  GradientsBySlot gradients{};        // For a relay's sum, what it holds.
};

// A shard's weight arena as this process sees it, read-only.
struct MappedWeights {
  Buffer memory;
  int fd = -1;  // That of host memory. It stays open for as long as the link lives.
};

// One trainer's connection to one shard, for one job. Calls return at once and may come from any
// thread. They touch the memory only after `ready`, and drop its owners when they have finished
// with it. A stale stamp completes with ABORTED, and a lost shard with UNAVAILABLE.
class Link {
 public:
  // Fails every request that is still in flight.
  virtual ~Link() = default;

  // The bytes are of the stamp's version if no step can commit meanwhile, or if a Confirm that
  // starts after the completion succeeds.
  virtual Completion Gather(const v1::Stamp& stamp, v1::Part part, std::vector<Transfer> into,
                            const Event& ready) = 0;

  // Gathers weights, but may complete as soon as their copies are queued on a GPU, with events for
  // those as its queued_work. It may not notice a stale stamp.
  virtual Completion Pull(const v1::Stamp& stamp, std::vector<Transfer> into, const Event& ready) {
    return Gather(stamp, v1::WEIGHT, std::move(into), ready);
  }

  // Succeeds once the pieces are at the stamp's version, unless they have moved past it.
  virtual Completion Confirm(const v1::Stamp& stamp, const std::vector<const Piece*>& pieces) = 0;

  // Completes once the shard has taken the gradients, so that its seal will include them.
  virtual Completion Scatter(const v1::Stamp& stamp, std::uint32_t slot,
                             std::vector<Transfer> gradients, const Event& ready) = 0;

  virtual Completion Write(const v1::Stamp& stamp, v1::Part part, std::vector<Transfer> values,
                           const Event& ready) = 0;

  // Fails every request, in flight or still to come, without waiting for the shard.
  virtual void Cancel() = 0;

  // Why the link is broken, if it is. It notices that without a request.
  virtual absl::Status failure() const = 0;

  // The latest version that the whole shard is known to have reached.
  virtual std::uint64_t settled_version() const = 0;

  // Null unless the transport maps the shard's weights.
  virtual const MappedWeights* mapped_weights() const = 0;

  virtual v1::Route route() const = 0;
};

// Waits for a completion in whatever way the caller does, so that it can be interrupted.
using Await = std::function<absl::Status(const Completion&)>;

// The trainer's side of a link that is being made.
struct Caller {
  v1::Stamp stamp;                 // Names the job.
  std::shared_ptr<Device> device;  // A transfer's memory is this device's, or the host's.
  Await await;
  // The frame size that the trainer prefers, for transports that allow a choice.
  std::size_t frame_bytes = 0;
  Credentials credentials;
  // If set, the link is to that shard, through the relay of the daemon that is called.
  std::optional<std::uint32_t> relayed_shard;
  bool follows_shard = false;  // The caller is a daemon with a higher index than the one it calls.
};

// `transport` is a Kind's name, or "auto" for the fastest available one other than NCCL. "nccl"
// is like "auto", but takes NCCL in place of gRPC, since NCCL refuses two processes on one GPU.
absl::Status ValidateTransport(const std::string& transport, DeviceId device);

absl::StatusOr<std::unique_ptr<Link>> Connect(const std::string& address,
                                              const std::string& transport, const Caller& caller);

}  // namespace paramd::transport
