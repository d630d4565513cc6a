#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "transport/grpc/pipe.h"
#include "transport/kind.h"
#include "transport/link.h"

namespace paramd::transport {

// Opens streams to one shard, while a link is being made.
class Dialer {
 public:
  struct Opened {
    std::unique_ptr<Pipe> pipe;
    v1::FrameHeader::Result offer;
  };

  // `peer` names the shard in errors.
  Dialer(std::shared_ptr<grpc::Channel> channel, std::string peer, Caller caller)
      : channel_(std::move(channel)), peer_(std::move(peer)), caller_(std::move(caller)) {}

  absl::StatusOr<Opened> Open(Kind kind, std::uint32_t window) const;
  // Opens another stream on the port that made `offer`.
  absl::StatusOr<std::unique_ptr<Pipe>> Join(const v1::FrameHeader::Result& offer,
                                             std::uint32_t window) const;

  absl::Status Await(const Completion& completion) const { return caller_.await(completion); }
  const std::shared_ptr<Device>& device() const { return caller_.device; }
  bool follows_shard() const { return caller_.follows_shard; }

 private:
  absl::StatusOr<Opened> Open(const v1::FrameHeader::Open& request, std::uint32_t window) const;

  const std::shared_ptr<grpc::Channel> channel_;
  const std::string peer_;
  const Caller caller_;
};

// Tells the shard that its offer on `pipe` is being taken.
Completion Accept(Pipe& pipe);

}  // namespace paramd::transport
