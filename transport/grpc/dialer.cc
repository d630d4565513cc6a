#include "transport/grpc/dialer.h"

#include "core/status.h"

namespace paramd::transport {

absl::StatusOr<Dialer::Opened> Dialer::Open(Kind kind, std::uint32_t window) const {
  v1::FrameHeader::Open request;
  request.set_transport(NameOf(kind));
  request.set_slot_bytes(caller_.frame_bytes);
  return Open(request, window);
}

absl::StatusOr<std::unique_ptr<Pipe>> Dialer::Join(const v1::FrameHeader::Result& offer,
                                                   std::uint32_t window) const {
  v1::FrameHeader::Open request;
  request.set_join(offer.join_token());
  ASSIGN_OR_RETURN(Opened opened, Open(request, window));
  return std::move(opened.pipe);
}

absl::StatusOr<Dialer::Opened> Dialer::Open(const v1::FrameHeader::Open& request,
                                            std::uint32_t window) const {
  auto pipe = std::make_unique<Pipe>(channel_, peer_, window);
  v1::FrameHeader header;
  *header.mutable_stamp() = caller_.stamp;
  *header.mutable_open() = request;
  if (caller_.relayed_shard) header.mutable_open()->set_relayed_shard(*caller_.relayed_shard);
  const auto result = std::make_shared<v1::FrameHeader::Result>();
  RETURN_IF_ERROR(Await(pipe->Ask(std::move(header), result)));
  return Opened{std::move(pipe), *result};
}

Completion Accept(Pipe& pipe) {
  v1::FrameHeader header;
  header.mutable_accept();
  return pipe.Ask(std::move(header));
}

}  // namespace paramd::transport
