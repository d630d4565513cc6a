#include "transport/nccl/nccl_link.h"

#include "transport/framed_link.h"
#include "transport/nccl/communicator.h"
#include "transport/packing.h"

namespace paramd::transport {
namespace {

Mutex trainers_turn;

// NCCL may never notice that the shard has died or refused, but the request's stream does.
nccl::Communicator::Watch FailsWith(const Completion& answer) {
  return [answer] { return answer.Poll().value_or(absl::OkStatus()); };
}

// Moves ring slots for both directions of a link.
class Mover {
 public:
  Mover(std::unique_ptr<nccl::Communicator> communicator, std::unique_ptr<Pipe> pipe)
      : communicator_(std::move(communicator)), pipe_(std::move(pipe)) {}

  absl::Status Move(Direction direction, std::uint32_t slot, std::size_t bytes) {
    v1::FrameHeader request;
    request.set_ring_slot(slot);
    request.mutable_move()->set_to_shard(direction == Direction::kUp);
    request.mutable_move()->set_bytes(bytes);
    ASSIGN_OR_RETURN(const Completion answer, MoveInTurn(request));
    return answer.Wait();
  }

 private:
  absl::StatusOr<Completion> MoveInTurn(const v1::FrameHeader& request) {
    const MutexLock lock(trainers_turn);
    RETURN_IF_ERROR(failure_);
    Completion answer = pipe_->Ask(request);
    failure_ = communicator_->Move(request, FailsWith(answer));
    if (failure_.ok()) return answer;
    pipe_.reset();  // Closing the stream stops the shard from waiting until its own deadline.
    return failure_;
  }

  const std::unique_ptr<nccl::Communicator> communicator_;
  std::unique_ptr<Pipe> pipe_ ABSL_GUARDED_BY(trainers_turn);
  absl::Status failure_ ABSL_GUARDED_BY(trainers_turn);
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
  const auto mover = std::make_shared<Mover>(std::move(communicator), std::move(moves.pipe));
  return std::make_unique<FramedLink>(
      Kind::kNccl, gpu, HalfLink{std::make_unique<NcclCarrier>(ring, gpu, mover), std::move(up)},
      HalfLink{std::make_unique<NcclCarrier>(ring, gpu, mover), std::move(down)});
}

}  // namespace paramd::transport
