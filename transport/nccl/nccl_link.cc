#include "transport/nccl/nccl_link.h"

#include <atomic>

#include "transport/framed_link.h"
#include "transport/nccl/communicator.h"
#include "transport/nccl/turn.h"
#include "transport/packing.h"

namespace paramd::transport {
namespace {

// NCCL may never notice that the shard has died or refused, but the request's stream does.
nccl::Communicator::Watch FailsWith(const Completion& answer) {
  return [answer] { return answer.Poll().value_or(absl::OkStatus()); };
}

// Moves ring slots for both directions of a link.
class Mover {
 public:
  Mover(std::unique_ptr<nccl::Communicator> communicator, std::unique_ptr<Pipe> pipe,
        bool follows_shard)
      : communicator_(std::move(communicator)),
        pipe_(std::move(pipe)),
        follows_shard_(follows_shard) {}

  absl::Status Move(Direction direction, std::uint32_t slot, std::size_t bytes) {
    v1::FrameHeader request;
    request.set_ring_slot(slot);
    request.mutable_move()->set_to_shard(direction == Direction::kUp);
    request.mutable_move()->set_bytes(bytes);
    absl::StatusOr<Completion> answer;
    {
      const MutexLock lock(mutex_);
      RETURN_IF_ERROR(failure_);
      answer = MoveInTurn(request);
      failure_ = answer.status();
    }
    if (answer.ok()) return answer->Wait();
    Cancel();  // Closing the stream stops the shard from waiting until its own deadline.
    return answer.status();
  }

  void Cancel() {
    cancelled_ = true;
    pipe_->Cancel();
  }

 private:
  absl::StatusOr<Completion> MoveInTurn(const v1::FrameHeader& request) {
    if (follows_shard_) {
      v1::FrameHeader reserve;
      reserve.mutable_move()->set_reserves(true);
      RETURN_IF_ERROR(pipe_->Ask(std::move(reserve)).Wait());
    }
    const auto watch = [this] {
      return cancelled_ ? Unavailable("the link was closed") : absl::OkStatus();
    };
    ASSIGN_OR_RETURN(const nccl::Turn turn, nccl::TakeTurn(watch));
    Completion answer = pipe_->Ask(request);
    RETURN_IF_ERROR(communicator_->Move(request, FailsWith(answer)));
    return answer;
  }

  const std::unique_ptr<nccl::Communicator> communicator_;
  const std::unique_ptr<Pipe> pipe_;
  const bool follows_shard_;
  std::atomic<bool> cancelled_ = false;
  Mutex mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

class NcclCarrier final : public RingCarrier {
 public:
  NcclCarrier(Ring ring, Device& gpu, std::shared_ptr<Mover> mover)
      : RingCarrier(std::move(ring), gpu), mover_(std::move(mover)) {}

  absl::Status Send(std::span<const Buffer> parts, Frame& request) override {
    RETURN_IF_ERROR(RingCarrier::Send(parts, request));
    return mover_->Move(Direction::kUp, request.header.ring_slot(), TotalBytes(parts));
  }

  absl::Status Receive(Frame& reply, std::uint32_t turn, std::span<const Buffer> parts) override {
    RETURN_IF_ERROR(mover_->Move(Direction::kDown, RingSlot(turn), TotalBytes(parts)));
    return RingCarrier::Receive(reply, turn, parts);
  }

  void Cancel() override { mover_->Cancel(); }

 private:
  const std::shared_ptr<Mover> mover_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Link>> ConnectNccl(const Dialer& dialer) {
  Device& gpu = *dialer.device();
  RETURN_IF_ERROR(nccl::Library::Load().status());
  ASSIGN_OR_RETURN(const Ring ring, nccl::AllocateRing(gpu));
  ASSIGN_OR_RETURN(Dialer::Opened moves, dialer.Open(Kind::kNccl, 1));
  const Completion accepted = Accept(*moves.pipe);
  ASSIGN_OR_RETURN(auto communicator,
                   nccl::Communicator::Join(moves.offer.nccl_id(), nccl::Side::kTrainer, ring, gpu,
                                            FailsWith(accepted)));
  RETURN_IF_ERROR(dialer.Await(accepted));
  ASSIGN_OR_RETURN(std::unique_ptr<Pipe> up, dialer.Join(moves.offer, nccl::kRing.up_slots));
  ASSIGN_OR_RETURN(std::unique_ptr<Pipe> down, dialer.Join(moves.offer, nccl::kRing.down_slots));
  const auto mover = std::make_shared<Mover>(std::move(communicator), std::move(moves.pipe),
                                             dialer.follows_shard());
  return std::make_unique<FramedLink>(
      Kind::kNccl, gpu, HalfLink{std::make_unique<NcclCarrier>(ring, gpu, mover), std::move(up)},
      HalfLink{std::make_unique<NcclCarrier>(ring, gpu, mover), std::move(down)});
}

}  // namespace paramd::transport
