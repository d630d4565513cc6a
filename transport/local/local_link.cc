#include "transport/local/local_link.h"

#include <sys/stat.h>

#include "core/gpu.h"
#include "core/mapping.h"
#include "core/status.h"
#include "transport/grpc/grpc_link.h"
#include "transport/local/handover.h"
#include "transport/ring.h"

namespace paramd::transport {
namespace {

struct Mapped {
  Buffer memory;
  // Some GPUs cannot pin a read-only mapping. Queueing a copy from it may then block.
  bool is_pageable = false;
};

absl::StatusOr<Mapped> MapOffered(const UniqueFd& fd, std::size_t bytes, bool on_gpu, Access access,
                                  Device& device) {
  if (on_gpu) {
    auto* const gpu = dynamic_cast<Gpu*>(&device);
    if (gpu == nullptr) return InvalidArgument("the shard offered a GPU's memory to the CPU");
    absl::StatusOr<Buffer> memory = gpu->Import(fd.get(), bytes, access);
    RETURN_IF_ERROR(Annotate(memory.status(), "the shard's GPU is hidden from this process, or " +
                                                  gpu->id().ToString() +
                                                  " has no peer access to it"));
    return Mapped{*std::move(memory)};
  }
  struct stat file{};
  if (fstat(fd.get(), &file) != 0) return ErrnoError("cannot inspect the shard's memory");
  const FileRange whole{fd.get(), 0, static_cast<std::size_t>(file.st_size)};
  if (whole.bytes < bytes) return DataLoss("the shard's memory is smaller than it said");
  ASSIGN_OR_RETURN(const Buffer memory, MapShared({&whole, 1}, access));
  const absl::StatusOr<Buffer> pinned = device.Pin(memory, access);
  return Mapped{pinned.value_or(memory), !pinned.ok()};
}

// Copies pieces out of a shard's mapped weights, on a stream of its own. Thread-safe.
class Copier {
 public:
  Copier(Buffer weights, Device& device)
      : weights_(std::move(weights)), stream_(device.NewStream()) {
    if (!device.id().is_host()) releaser_.emplace();
  }

  // Unless `may_leave_queued`, or on the host, the copies are done when this returns.
  absl::StatusOr<Event> Copy(std::span<const Transfer> into, const Event& ready,
                             bool may_leave_queued) {
    stream_->WaitFor(ready);
    for (const Transfer& transfer : into) {
      const View to = transfer.memory.view;
      stream_->Copy(to, weights_.view.Slice(transfer.piece->weight_at, to.size()));
    }
    Event copied = stream_->Record();
    if (may_leave_queued && releaser_) {
      releaser_->Post(
          [copied, held = std::vector(into.begin(), into.end())] { copied.Wait().IgnoreError(); });
      return copied;
    }
    RETURN_IF_ERROR(copied.Wait());
    return Event();
  }

 private:
  const Buffer weights_;
  const std::unique_ptr<Stream> stream_;
  std::optional<Worker> releaser_;  // It holds the memory of queued copies until they are done.
};

class MappedLink final : public FramedLink {
 public:
  MappedLink(Kind kind, Device& device, HalfLink up, HalfLink down,
             const std::string& fallback_reason, UniqueFd weights_fd, const Mapped& weights)
      : FramedLink(kind, device, std::move(up), std::move(down), fallback_reason),
        queues_at_once_(!device.id().is_host() && !weights.is_pageable),
        weights_fd_(std::move(weights_fd)),
        weights_{weights.memory, weights_fd_.get()},
        copier_(std::make_shared<Copier>(weights.memory, device)) {}

  Completion Gather(const v1::Stamp& stamp, v1::Part part, std::vector<Transfer> into,
                    const Event& ready) override {
    if (part != v1::WEIGHT) return FramedLink::Gather(stamp, part, std::move(into), ready);
    return ConfirmAndCopy(stamp, std::move(into), ready, /*may_leave_queued=*/false);
  }

  Completion Pull(const v1::Stamp& stamp, std::vector<Transfer> into, const Event& ready) override {
    if (!queues_at_once_ || settled_version() < stamp.version()) {
      return ConfirmAndCopy(stamp, std::move(into), ready, /*may_leave_queued=*/true);
    }
    const Completion completion(1);
    const absl::StatusOr<Event> copied = copier_->Copy(into, ready, /*may_leave_queued=*/true);
    completion.Finish(copied.status(), copied.value_or(Event()));
    return completion;
  }

  const MappedWeights* mapped_weights() const override { return &weights_; }

 private:
  Completion ConfirmAndCopy(const v1::Stamp& stamp, std::vector<Transfer> into, const Event& ready,
                            bool may_leave_queued) {
    std::vector<const Piece*> pieces;
    pieces.reserve(into.size());
    for (const Transfer& transfer : into) pieces.push_back(transfer.piece);
    // The callback must not capture `this`, since it may still run while the base class is
    // destroyed.
    return ConfirmThen(stamp, pieces,
                       [copier = copier_, ready, may_leave_queued,
                        transfers = std::make_shared<std::vector<Transfer>>(std::move(into))](
                           std::size_t begin, std::size_t end) {
                         return copier->Copy(std::span(*transfers).subspan(begin, end - begin),
                                             ready, may_leave_queued);
                       });
  }

  const bool queues_at_once_;  // Whether starting a copy takes no time.
  const UniqueFd weights_fd_;
  const MappedWeights weights_;
  const std::shared_ptr<Copier> copier_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Link>> ConnectLocal(const Dialer& dialer, Kind kind,
                                                   const std::string& fallback_reason) {
  Device& device = *dialer.device();
  ASSIGN_OR_RETURN(const Dialer::Opened opened, dialer.Open(kind, 1));
  const v1::FrameHeader::Memory& offered = opened.offer.memory();
  ASSIGN_OR_RETURN(const UniqueFd connection,
                   ConnectToOffer(opened.offer.shm_socket(), opened.offer.shm_token()));
  RETURN_IF_ERROR(dialer.Await(Accept(*opened.pipe)));
  ASSIGN_OR_RETURN(std::vector<UniqueFd> fds,
                   ReceiveDescriptors(connection, offered.has_weight_bytes() ? 2 : 1));

  Ring ring{
      {offered.slot_bytes(), offered.up_slots(), offered.down_slots(), offered.deferred_slots()}};
  if (ring.shape.deferred >= ring.shape.up_slots) return DataLoss("the shard's ring has no room");
  ASSIGN_OR_RETURN(const Mapped slots,
                   MapOffered(fds.back(), ring.shape.bytes(), kind == Kind::kCudaIpc,
                              Access::kReadWrite, device));
  ring.memory = slots.memory;
  HalfLink up{std::make_unique<RingCarrier>(ring, device)};
  ASSIGN_OR_RETURN(up.pipe, dialer.Join(opened.offer, ring.shape.up_window()));
  // Whatever is not mapped, such as the moments, comes this way.
  HalfLink down;
  if (ring.shape.down_slots == 0) {
    ASSIGN_OR_RETURN(down, OpenGrpcHalfLink(dialer, Direction::kDown));
  } else {
    down.carrier = std::make_unique<RingCarrier>(ring, device);
    ASSIGN_OR_RETURN(down.pipe, dialer.Join(opened.offer, ring.shape.down_slots));
  }
  if (!offered.has_weight_bytes()) {
    return std::make_unique<FramedLink>(kind, device, std::move(up), std::move(down),
                                        fallback_reason);
  }
  ASSIGN_OR_RETURN(const Mapped weights,
                   MapOffered(fds.front(), offered.weight_bytes(), offered.weights_on_gpu(),
                              Access::kReadOnly, device));
  // A forked child would inherit the descriptor, and with it keep the GPU's memory.
  if (offered.weights_on_gpu()) fds.front() = UniqueFd();
  return std::make_unique<MappedLink>(kind, device, std::move(up), std::move(down), fallback_reason,
                                      std::move(fds.front()), weights);
}

}  // namespace paramd::transport
