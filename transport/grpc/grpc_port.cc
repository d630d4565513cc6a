#include "transport/grpc/payloads.h"
#include "transport/port.h"

namespace paramd::transport {
namespace {

class GrpcPort final : public Port {
 public:
  explicit GrpcPort(std::shared_ptr<Device> device) : payloads_(std::move(device)) {}

  std::size_t frame_bytes() const override { return kMaxPayloadBytes; }

  absl::StatusOr<Buffer> Receive(Frame& request, std::size_t bytes) override {
    if (request.payload.size() != bytes) {
      return InvalidArgument("the payload has ", request.payload.size(),
                             " bytes, but its ranges need ", bytes);
    }
    return payloads_.Stage(request.payload);
  }

  absl::Status Deliver(const Frame& /*request*/, std::span<const Buffer> parts,
                       Frame& reply) override {
    return payloads_.Fill(reply.payload, parts);
  }

 private:
  Payloads payloads_;
};

}  // namespace

OpenedPort OpenGrpcPort(std::shared_ptr<Device> device) {
  return std::make_shared<GrpcPort>(std::move(device));
}

}  // namespace paramd::transport
