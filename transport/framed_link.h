// What all transports share: requests are cut into frames, which travel on two gRPC streams so that
// gathers do not queue behind gradients. Only the carriers of their payloads differ.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/worker.h"
#include "transport/carrier.h"
#include "transport/grpc/pipe.h"
#include "transport/kind.h"
#include "transport/link.h"

namespace paramd::transport {

// One direction of a link.
struct HalfLink {
  std::unique_ptr<Carrier> carrier;
  // Its window must not exceed the ring's for this direction. It comes last because its
  // thread uses the carrier.
  std::unique_ptr<Pipe> pipe;
};

class FramedLink : public Link {
 public:
  FramedLink(Kind kind, const Device& device, HalfLink up, HalfLink down,
             const std::string& fallback_reason = "");

  Completion Gather(const v1::Stamp& stamp, v1::Part part, std::vector<Transfer> into,
                    const Event& ready) override;
  Completion Confirm(const v1::Stamp& stamp, const std::vector<const Piece*>& pieces) override;
  Completion Scatter(const v1::Stamp& stamp, std::uint32_t slot, std::vector<Transfer> gradients,
                     const Event& ready) override;
  Completion Write(const v1::Stamp& stamp, v1::Part part, std::vector<Transfer> values,
                   const Event& ready) override;
  void Cancel() override;

  absl::Status failure() const override;
  std::uint64_t settled_version() const override { return settled_version_; }
  const MappedWeights* mapped_weights() const override { return nullptr; }
  v1::Route route() const override { return route_; }

 protected:
  // Takes a range of indices into the pieces, and returns the completion's queued work.
  using Then = std::function<absl::StatusOr<Event>(std::size_t begin, std::size_t end)>;

  // Like Confirm, but calls `then` for the pieces that have been confirmed, before it completes.
  Completion ConfirmThen(const v1::Stamp& stamp, const std::vector<const Piece*>& pieces,
                         const Then& then);

 private:
  Completion Upload(const v1::FrameHeader& header, const std::vector<Transfer>& transfers,
                    const Event& ready);
  void NoteSettled(std::uint64_t version, const Frame& reply);

  v1::Route route_;
  std::atomic<std::uint64_t> next_sequence_ = 0;
  std::atomic<std::uint64_t> settled_version_ = 0;
  // These come last, since their threads use the other members.
  HalfLink up_;
  HalfLink down_;
  // An upload starts by waiting for its memory. On a GPU it waits on this thread, so that the
  // trainer can run ahead of its stream.
  std::optional<Worker> uploader_;
};

}  // namespace paramd::transport
