// The "grpc" transport, and the control path of the others.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "transport/grpc/pipe.h"
#include "transport/link.h"

namespace paramd::transport {

// How many scatter or write frames may be in flight on one link.
inline constexpr std::uint32_t kUploadWindow = 4;

// Sends one frame, and waits for its result.
absl::StatusOr<v1::FrameHeader::Result> Call(Pipe& pipe, const v1::FrameHeader& header,
                                             const Await& await);

// Binds the stream to the job. It may be repeated with another transport.
absl::StatusOr<v1::FrameHeader::Result> Open(Pipe& pipe, const v1::Stamp& stamp,
                                             const std::string& transport, const Await& await);

// Two open streams, so that gathers do not queue behind gradients.
struct Pipes {
  std::unique_ptr<Pipe> down;
  std::unique_ptr<Pipe> up;
};

absl::StatusOr<Pipes> OpenPipes(const std::string& address, const v1::Stamp& stamp,
                                const Await& await);

class GrpcLink : public Link {
 public:
  // Puts the parts of an upload where the shard will find them. `slot` is the pipe's.
  using Packer = std::function<void(const std::vector<Buffer>& parts, std::uint32_t slot, Frame&)>;

  static void BorrowAsPayload(const std::vector<Buffer>& parts, std::uint32_t slot, Frame& frame);

  GrpcLink(Pipes pipes, v1::Route route, Packer pack = BorrowAsPayload)
      : route_(std::move(route)), pack_(std::move(pack)), pipes_(std::move(pipes)) {}

  Completion Gather(const v1::Stamp& stamp, v1::Part part, std::vector<Transfer> into,
                    const Event& ready) override;
  Completion Confirm(const v1::Stamp& stamp, const std::vector<const Piece*>& pieces) override;
  Completion Scatter(const v1::Stamp& stamp, std::uint32_t slot, std::vector<Transfer> gradients,
                     const Event& ready) override;
  Completion Write(const v1::Stamp& stamp, v1::Part part, std::vector<Transfer> values,
                   const Event& ready) override;

  std::uint64_t settled_version() const override { return settled_version_; }
  const MappedWeights* mapped_weights() const override { return nullptr; }
  v1::Route route() const override { return route_; }

 protected:
  // Confirm, which runs `then` before it completes, if it succeeds.
  Completion ConfirmThen(const v1::Stamp& stamp, const std::vector<const Piece*>& pieces,
                         const std::function<void(std::size_t piece_index)>& then);

 private:
  Completion Upload(const v1::FrameHeader& header, const std::vector<Transfer>& transfers,
                    const Event& ready);
  void NoteSettled(std::uint64_t version, const Frame& reply);

  const v1::Route route_;
  const Packer pack_;
  std::atomic<std::uint64_t> next_sequence_ = 0;
  std::atomic<std::uint64_t> settled_version_ = 0;
  Pipes pipes_;  // Last, since their threads use the rest.
};

}  // namespace paramd::transport
