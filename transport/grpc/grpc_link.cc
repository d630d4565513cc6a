#include "transport/grpc/grpc_link.h"

#include "core/status.h"
#include "transport/grpc/payloads.h"
#include "transport/packing.h"

namespace paramd::transport {
namespace {

constexpr std::uint32_t kUploadWindow = 4;
// Gather requests are small, and their payloads wait in the shard's arena, not in any queue.
constexpr std::uint32_t kDownloadWindow = 16;

class PayloadCarrier final : public Carrier {
 public:
  explicit PayloadCarrier(std::shared_ptr<Device> device) : payloads_(std::move(device)) {}

  std::size_t frame_bytes() const override { return kMaxPayloadBytes; }

  absl::Status Send(std::span<const Buffer> parts, Frame& request) override {
    return payloads_.Fill(request.payload, parts);
  }

  absl::Status Receive(Frame& reply, std::uint32_t /*turn*/,
                       std::span<const Buffer> parts) override {
    if (reply.payload.size() != TotalBytes(parts))
      return DataLoss("the shard's frame is cut short");
    return payloads_.Drain(reply.payload, parts);
  }

 private:
  Payloads payloads_;
};

}  // namespace

absl::StatusOr<HalfLink> OpenGrpcHalfLink(const Dialer& dialer, Direction direction) {
  const std::uint32_t window = direction == Direction::kUp ? kUploadWindow : kDownloadWindow;
  ASSIGN_OR_RETURN(Dialer::Opened opened, dialer.Open(Kind::kGrpc, window));
  return HalfLink{std::make_unique<PayloadCarrier>(dialer.device()), std::move(opened.pipe)};
}

absl::StatusOr<std::unique_ptr<Link>> ConnectGrpc(const Dialer& dialer,
                                                  const std::string& fallback_reason) {
  ASSIGN_OR_RETURN(HalfLink up, OpenGrpcHalfLink(dialer, Direction::kUp));
  ASSIGN_OR_RETURN(HalfLink down, OpenGrpcHalfLink(dialer, Direction::kDown));
  return std::make_unique<FramedLink>(Kind::kGrpc, *dialer.device(), std::move(up), std::move(down),
                                      fallback_reason);
}

}  // namespace paramd::transport
