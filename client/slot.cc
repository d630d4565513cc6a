#include "client/slot.h"

#include "core/status.h"

namespace paramd::client {
namespace {

constexpr std::size_t kBatchTensors = 1024;
// Ends a loop that retries in vain, as when ranks keep voiding one another's attempts.
constexpr int kMaxAbortsInARow = 32;

absl::Status StillFinishing() {
  return FailedPrecondition("the last step was interrupted while it waited; call it again first");
}

}  // namespace

Slot::Slot(Session& session, Router& router, const JobOptions& options)
    : session_(session),
      router_(router),
      rank_(options.rank),
      world_size_(options.world_size),
      pace_(router.pace()) {}

absl::Status Slot::Claim() {
  if (claimed_) return absl::OkStatus();
  v1::TrainerMessage request;
  request.mutable_claim()->set_rank(rank_);
  request.mutable_claim()->set_world_size(world_size_);
  RETURN_IF_ERROR(session_.Call(std::move(request)).status());
  claimed_ = true;
  return absl::OkStatus();
}

bool Slot::in_mid_step() const {
  const MutexLock lock(mutex_);
  return open_.has_value();
}

Slot::Contribution& Slot::Open(const v1::JobView& view) {
  if (open_) return *open_;
  return open_.emplace(
      Contribution{.stamp = view.stamp(),
                   .behind = view.discards() > discards_,
                   .chunk_counts = std::vector<std::uint64_t>(router_.shard_count())});
}

absl::Status Slot::Scatter(TensorData gradient, Stream* stream) {
  RETURN_IF_ERROR(Claim());
  if (finishing_) return StillFinishing();
  ASSIGN_OR_RETURN(const JobView view, session_.AwaitUsable());
  {
    const MutexLock lock(mutex_);
    Contribution& open = Open(*view);
    // The attempt is void. Finish says so; failing here would break off backward for nothing.
    if (open.behind || open.stamp.attempt() != view->stamp().attempt()) return absl::OkStatus();
    if (stream != batch_.stream) Flush(open);
    open.tensors.insert(gradient.tensor);
    batch_.stream = stream;
    batch_.ready = stream != nullptr ? stream->Record() : Event();
    batch_.bytes += gradient.memory.view.size();
    batch_.gradients.push_back(std::move(gradient));
    if (batch_.bytes < pace_.batch_bytes && batch_.gradients.size() < kBatchTensors) {
      return absl::OkStatus();
    }
    Flush(open);
  }
  return Drain(pace_.unacknowledged_bytes);
}

void Slot::Flush(Contribution& open) {
  const Batch batch = std::exchange(batch_, {});
  if (batch.gradients.empty()) return;
  sent_.push_back(std::make_shared<Sent>(
      Sent{router_.Scatter(open.stamp, rank_, batch.gradients, batch.ready, open.chunk_counts),
           batch.bytes}));
  sent_bytes_ += batch.bytes;
  scattered_bytes_ += batch.bytes;
}

absl::Status Slot::Drain(std::size_t bytes) {
  for (std::shared_ptr<const Sent> oldest;;) {
    {
      const MutexLock lock(mutex_);
      if (!sent_.empty() && sent_.front() == oldest) {
        sent_bytes_ -= oldest->bytes;
        sent_.pop_front();
      }
      if (sent_.empty() || (bytes > 0 && (sent_bytes_ <= bytes || sent_.size() == 1))) {
        return absl::OkStatus();
      }
      oldest = sent_.front();
    }
    for (const transport::Completion& part : oldest->done) {
      // A shard refuses only the gradients of a void attempt, which Finish reports.
      const absl::Status status = session_.waiter().Wait(part);
      if (!absl::IsAborted(status)) RETURN_IF_ERROR(status);
    }
  }
}

void Slot::Reset(std::uint64_t discards) {
  const MutexLock lock(mutex_);
  open_.reset();
  batch_ = {};
  discards_ = discards;
  finishing_ = false;
}

absl::Status Slot::Discard() {
  if (finishing_) return StillFinishing();
  std::uint64_t count = 0;
  {
    const MutexLock lock(mutex_);
    if (!open_) return absl::OkStatus();
    count = discards_ + 1;
  }
  v1::TrainerMessage request;
  request.mutable_discard()->set_count(count);
  RETURN_IF_ERROR(session_.Call(std::move(request)).status());
  Reset(count);
  return absl::OkStatus();
}

absl::Status Slot::Abandon() {
  if (finishing_) return StillFinishing();
  v1::TrainerMessage request;
  {
    const MutexLock lock(mutex_);
    if (!open_) return absl::OkStatus();
    if (!open_->behind) request.mutable_discard()->set_attempt(open_->stamp.attempt());
  }
  if (request.has_discard()) RETURN_IF_ERROR(session_.Call(std::move(request)).status());
  Reset(session_.view()->discards());
  return absl::OkStatus();
}

absl::StatusOr<v1::TrainerMessage> Slot::PrepareFinish(const SlotReport& report) {
  ASSIGN_OR_RETURN(const JobView view, session_.AwaitUsable());
  v1::TrainerMessage request;
  v1::TrainerMessage::Finish& finish = *request.mutable_finish();
  finish.mutable_settings()->mutable_groups()->Add(report.groups.begin(), report.groups.end());
  finish.mutable_settings()->set_max_grad_norm(report.max_grad_norm);
  finish.mutable_settings()->set_loss_scale(report.loss_scale);
  finish.set_items(report.items);
  finish.set_trainer_state(report.trainer_state);
  if (rank_ == 0) {
    finish.mutable_changed_buffers()->Add(report.changed_buffers.begin(),
                                          report.changed_buffers.end());
  }
  if (request.ByteSizeLong() > kMaxBufferBytes + kMaxSpecBytes) {
    return InvalidArgument("the trainer's state and buffers are far past their limits");
  }
  const MutexLock lock(mutex_);
  Contribution& open = Open(*view);
  if (open.behind) return Aborted(view->void_reason());
  Flush(open);
  finish.set_attempt(open.stamp.attempt());
  finish.mutable_chunk_counts()->Assign(open.chunk_counts.begin(), open.chunk_counts.end());
  finish.mutable_tensors()->Add(open.tensors.begin(), open.tensors.end());
  return request;
}

absl::StatusOr<v1::StepOutcome> Slot::Finish(const SlotReport& report) {
  absl::StatusOr<v1::StepOutcome> outcome = FinishAttempt(report);
  aborts_in_a_row_ = absl::IsAborted(outcome.status()) ? aborts_in_a_row_ + 1 : 0;
  if (aborts_in_a_row_ < kMaxAbortsInARow) return outcome;
  return FailedPrecondition("giving up after ", std::exchange(aborts_in_a_row_, 0),
                            " aborted attempts in a row; in the last, ",
                            outcome.status().message());
}

absl::StatusOr<v1::StepOutcome> Slot::FinishAttempt(const SlotReport& report) {
  RETURN_IF_ERROR(Claim());
  absl::StatusOr<v1::TrainerMessage> request = PrepareFinish(report);
  if (absl::IsAborted(request.status())) Reset(session_.view()->discards());
  RETURN_IF_ERROR(request.status());
  RETURN_IF_ERROR(Drain(0));

  const std::uint64_t attempt = request->finish().attempt();
  const bool was_finishing = finishing_.exchange(true);
  const absl::StatusOr<v1::CoordinatorMessage> reply = session_.Call(*std::move(request));
  if (reply.ok()) {
    Reset(0);
    return reply->outcome();
  }
  const absl::Status& status = reply.status();
  if (absl::IsCancelled(status) || absl::IsDeadlineExceeded(status)) return status;  // Unanswered.
  const JobView view = session_.view();
  if (view->stamp().attempt() != attempt) {
    Reset(view->discards());
  } else {
    finishing_ = was_finishing;  // Refused, and the gradients are still there.
  }
  return status;
}

}  // namespace paramd::client
