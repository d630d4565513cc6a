#include "transport/shm/shm_link.h"

#include <sys/stat.h>

#include "core/mapping.h"
#include "core/status.h"
#include "transport/grpc/grpc_link.h"
#include "transport/shm/handover.h"

namespace paramd::transport {
namespace {

absl::StatusOr<Buffer> MapWhole(const UniqueFd& fd, Access access, Device& device) {
  struct stat file{};
  if (fstat(fd.get(), &file) != 0) return ErrnoError("cannot inspect the shard's memory");
  const FileRange whole{fd.get(), 0, static_cast<std::size_t>(file.st_size)};
  ASSIGN_OR_RETURN(const Buffer memory, MapShared({&whole, 1}, access));
  // Some GPUs cannot pin a read-only mapping. The driver then stages the copies itself.
  return device.Pin(memory, access).value_or(memory);
}

class ShmLink final : public FramedLink {
 public:
  ShmLink(Device& device, HalfLink up, HalfLink down, UniqueFd weights_fd, Buffer weights)
      : FramedLink(Kind::kShm, device, std::move(up), std::move(down)),
        weights_fd_(std::move(weights_fd)),
        weights_{std::move(weights), weights_fd_.get()},
        stream_(device.NewStream()) {}

  Completion Gather(const v1::Stamp& stamp, v1::Part part, std::vector<Transfer> into,
                    const Event& ready) override {
    if (part != v1::WEIGHT) return FramedLink::Gather(stamp, part, std::move(into), ready);
    std::vector<const Piece*> pieces;
    pieces.reserve(into.size());
    for (const Transfer& transfer : into) pieces.push_back(transfer.piece);
    // The callback must not capture `this`, since it may still run while the base class is
    // destroyed.
    return ConfirmThen(stamp, pieces,
                       [arena = weights_.memory, stream = stream_, ready,
                        transfers = std::make_shared<std::vector<Transfer>>(std::move(into))](
                           std::size_t begin, std::size_t end) {
                         stream->WaitFor(ready);
                         for (std::size_t i = begin; i < end; ++i) {
                           const auto& [piece, dtype, memory] = (*transfers)[i];
                           stream->Copy(memory.view,
                                        arena.view.Slice(piece->weight_at, memory.view.size()));
                         }
                         return stream->Record().Wait();
                       });
  }

  const MappedWeights* mapped_weights() const override { return &weights_; }

 private:
  UniqueFd weights_fd_;
  MappedWeights weights_;
  std::shared_ptr<Stream> stream_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Link>> ConnectShm(const Dialer& dialer) {
  Device& device = *dialer.device();
  ASSIGN_OR_RETURN(Dialer::Opened opened, dialer.Open(Kind::kShm, kShmRing.up_slots));
  ASSIGN_OR_RETURN(const UniqueFd connection,
                   ConnectToOffer(opened.offer.shm_socket(), opened.offer.shm_token()));
  RETURN_IF_ERROR(dialer.Await(Accept(*opened.pipe)));
  ASSIGN_OR_RETURN(auto fds, ReceiveDescriptors(connection));
  ASSIGN_OR_RETURN(Buffer weights, MapWhole(fds[0], Access::kReadOnly, device));
  ASSIGN_OR_RETURN(Buffer ring, MapWhole(fds[1], Access::kReadWrite, device));
  if (ring.view.size() != kShmRing.bytes()) {
    return FailedPrecondition("the shard's ring has another size; is it of another version?");
  }
  HalfLink up{
      std::make_unique<RingCarrier>(Ring{kShmRing, std::move(ring)}, Direction::kUp, device),
      std::move(opened.pipe)};
  // Masters and moments are not mapped, so they are gathered over gRPC.
  ASSIGN_OR_RETURN(HalfLink down, OpenGrpcHalfLink(dialer, Direction::kDown));
  return std::make_unique<ShmLink>(device, std::move(up), std::move(down), std::move(fds[0]),
                                   std::move(weights));
}

}  // namespace paramd::transport
