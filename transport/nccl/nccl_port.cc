#include "core/mutex.h"
#include "transport/nccl/communicator.h"
#include "transport/nccl/turn.h"

namespace paramd::transport {
namespace {

nccl::Communicator::Watch FailsOnce(const Port::Gone& gone) {
  return [&gone] { return gone() ? Unavailable("the trainer has gone") : absl::OkStatus(); };
}

class NcclPort final : public RingPort {
 public:
  NcclPort(Ring ring, Gpu& gpu, std::string id)
      : RingPort(std::move(ring), gpu), gpu_(gpu), id_(std::move(id)) {}

  absl::Status Accept(const Gone& gone) override {
    const MutexLock lock(mutex_);
    if (id_.empty()) return RingPort::Accept(gone);
    ASSIGN_OR_RETURN(communicator_,
                     nccl::Communicator::Join(std::exchange(id_, ""), nccl::Side::kShard, ring(),
                                              gpu_, FailsOnce(gone)));
    return absl::OkStatus();
  }

  absl::Status Move(const v1::FrameHeader& request, const Gone& gone) override {
    const MutexLock lock(mutex_);
    if (!communicator_) return RingPort::Move(request, gone);
    nccl::Turn turn = std::move(reserved_);
    if (!turn) {
      ASSIGN_OR_RETURN(turn, nccl::TakeTurn(FailsOnce(gone)));
    }
    if (!request.move().reserves()) return communicator_->Move(request, FailsOnce(gone));
    reserved_ = std::move(turn);
    return absl::OkStatus();
  }

 private:
  Gpu& gpu_;
  Mutex mutex_;
  std::string id_ ABSL_GUARDED_BY(mutex_);  // Cleared when the trainer accepts.
  std::unique_ptr<nccl::Communicator> communicator_ ABSL_GUARDED_BY(mutex_);
  nccl::Turn reserved_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

OpenedPort OpenNcclPort(Gpu& gpu, v1::FrameHeader::Result& result) {
  ASSIGN_OR_RETURN(Ring ring, nccl::AllocateRing(gpu));
  ASSIGN_OR_RETURN(*result.mutable_nccl_id(), nccl::Communicator::NewId());
  return std::make_shared<NcclPort>(std::move(ring), gpu, result.nccl_id());
}

}  // namespace paramd::transport
