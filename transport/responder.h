#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <utility>

#include "transport/backend.h"
#include "transport/port_registry.h"

namespace paramd::transport {

// Answers the frames of one stream. `backend` and `ports` must outlive it.
class Responder {
 public:
  using HangUp = std::function<void()>;  // Ends the stream, from any thread.

  Responder(ShardBackend& backend, PortRegistry& ports, Port::Gone gone, HangUp hang_up,
            bool may_write)
      : backend_(backend),
        ports_(ports),
        gone_(std::move(gone)),
        hang_up_(std::move(hang_up)),
        may_write_(may_write) {}

  // `request` is the result of Decode. An early request waits until the shard has caught up, or
  // until its trainer has gone.
  Frame Answer(absl::StatusOr<Frame> request);

 private:
  absl::Status Handle(Frame& request, Frame& reply);
  absl::Status Open(const v1::FrameHeader& header, v1::FrameHeader::Result& result);
  absl::StatusOr<std::shared_ptr<JobBackend>> FindJob() const;
  absl::Status Gather(JobBackend& job, const Frame& request, Frame& reply);
  absl::Status Upload(JobBackend& job, Frame& request);
  // Ends an upload. Waits for the one whose ring slot the trainer may use once it has the answer.
  absl::Status FreeOldestSlot();

  ShardBackend& backend_;
  PortRegistry& ports_;
  const Port::Gone gone_;
  const HangUp hang_up_;
  const bool may_write_;
  std::uint64_t job_id_ = 0;
  // A later relay for the same shard would not do, since the trainer has mapped this one's memory.
  std::optional<std::weak_ptr<JobBackend>> relay_;
  std::optional<std::stop_callback<HangUp>> on_end_;
  std::shared_ptr<Port> port_;
  Event consumed_;              // When the payload of the scatter being answered is free.
  std::deque<Event> deferred_;  // The same for the latest uploads that have been answered.
};

}  // namespace paramd::transport
