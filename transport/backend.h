// The interface through which transports reach a shard's jobs. shard.proto has the contracts of the
// requests.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <stop_token>
#include <vector>

#include "absl/status/statusor.h"
#include "core/device.h"
#include "paramd/v1/shard.pb.h"

namespace paramd::transport {

// The status of a request whose stamp the shard has not reached yet.
inline constexpr absl::StatusCode kEarly = absl::StatusCode::kOutOfRange;

struct Readable {
  std::vector<Buffer> ranges;
  std::vector<Event> ready;  // The ranges hold the requested version once these are reached.
  // The whole shard holds that version once this is reached. A relay may have no such event yet.
  std::optional<Event> settled;
};

// One job on one shard, or on a relay for it. Only AwaitChange waits for another process, and a
// refused call changes nothing.
class JobBackend {
 public:
  virtual ~JobBackend() = default;

  virtual absl::StatusOr<Readable> Gather(const v1::FrameHeader& request) = 0;

  // `payload` has the size that the ranges need, and is in use until the event is reached. A
  // gradient may be left as it is until then, so that one wait has several added together.
  virtual absl::StatusOr<Event> Scatter(const v1::FrameHeader& request, const Buffer& payload) = 0;
  virtual absl::StatusOr<Event> Write(const v1::FrameHeader& request, View payload) = 0;

  // Waits until an early request is worth trying again, or for at most `longest`.
  virtual void AwaitChange(const v1::FrameHeader& request, std::chrono::milliseconds longest) = 0;

  virtual const Arena& weights() const = 0;

  // Says when to hang up on the trainers, for a backend that can end while their sessions go on.
  virtual std::stop_token end_token() const { return {}; }
};

class ShardBackend {
 public:
  virtual ~ShardBackend() = default;
  virtual absl::StatusOr<std::shared_ptr<JobBackend>> Find(std::uint64_t job_id) = 0;
  // Returns this daemon's relay for another shard of the job, which it starts if there is none. The
  // caller must not keep the relay alive.
  virtual absl::StatusOr<std::shared_ptr<JobBackend>> FindRelay(const v1::Stamp& stamp,
                                                                std::uint32_t shard) = 0;
  virtual const std::shared_ptr<Device>& device() const = 0;
};

}  // namespace paramd::transport
