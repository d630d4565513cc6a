#include "transport/shm/shm_link.h"

#include <sys/stat.h>

#include <algorithm>

#include "core/mapping.h"
#include "core/status.h"
#include "transport/shm/handover.h"

namespace paramd::transport {
namespace {

absl::StatusOr<Buffer> MapWeights(const UniqueFd& fd) {
  struct stat file{};
  if (fstat(fd.get(), &file) != 0) return ErrnoError("cannot inspect the shard's memory");
  const FileRange whole{fd.get(), 0, static_cast<std::size_t>(file.st_size)};
  return MapShared({&whole, 1}, Access::kReadOnly);
}

GrpcLink::Packer CopyIntoRing(Buffer ring) {
  return
      [ring = std::move(ring)](const std::vector<Buffer>& parts, std::uint32_t slot, Frame& frame) {
        auto next = ring.view.Slice(slot * kMaxPayloadBytes, kMaxPayloadBytes).HostBytes().begin();
        for (const Buffer& part : parts) next = std::ranges::copy(part.view.HostBytes(), next).out;
        frame.header.set_ring_slot(slot);
      };
}

v1::Route ShmRoute() {
  v1::Route route;
  route.set_transport("shm");
  return route;
}

class ShmLink final : public GrpcLink {
 public:
  ShmLink(Pipes pipes, UniqueFd weights_fd, Buffer weights, Buffer ring)
      : GrpcLink(std::move(pipes), ShmRoute(), CopyIntoRing(std::move(ring))),
        weights_fd_(std::move(weights_fd)),
        weights_{std::move(weights), weights_fd_.get()} {}

  Completion Gather(const v1::Stamp& stamp, v1::Part part, std::vector<Transfer> into,
                    const Event& ready) override {
    if (part != v1::WEIGHT) return GrpcLink::Gather(stamp, part, std::move(into), ready);
    std::vector<const Piece*> pieces;
    pieces.reserve(into.size());
    for (const Transfer& transfer : into) pieces.push_back(transfer.piece);
    return ConfirmThen(
        stamp, pieces,
        [arena = weights_.memory, ready,
         transfers = std::make_shared<std::vector<Transfer>>(std::move(into))](std::size_t i) {
          const Transfer& transfer = (*transfers)[i];
          const View from =
              arena.view.Slice(transfer.piece->weight_at, transfer.memory.view.size());
          ready.Wait();
          std::ranges::copy(from.HostBytes(), transfer.memory.view.HostBytes().begin());
        });
  }

  const MappedWeights* mapped_weights() const override { return &weights_; }

 private:
  UniqueFd weights_fd_;
  MappedWeights weights_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Link>> ConnectShm(Pipes& pipes, const v1::Stamp& stamp,
                                                 const Await& await) {
  ASSIGN_OR_RETURN(const v1::FrameHeader::Result offer, Open(*pipes.up, stamp, "shm", await));
  ASSIGN_OR_RETURN(const UniqueFd connection,
                   ConnectToOffer(offer.shm_socket(), offer.shm_token()));
  v1::FrameHeader accept;
  accept.mutable_accept_shm();
  RETURN_IF_ERROR(Call(*pipes.up, accept, await).status());
  ASSIGN_OR_RETURN(auto fds, ReceiveDescriptors(connection));
  ASSIGN_OR_RETURN(Buffer weights, MapWeights(fds[0]));
  const FileRange whole_ring{fds[1].get(), 0, kRingBytes};
  ASSIGN_OR_RETURN(Buffer ring, MapShared({&whole_ring, 1}, Access::kReadWrite));
  return std::make_unique<ShmLink>(std::move(pipes), std::move(fds[0]), std::move(weights),
                                   std::move(ring));
}

}  // namespace paramd::transport
