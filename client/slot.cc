#include "client/slot.h"

#include <algorithm>

#include "core/status.h"
#include "transport/kind.h"

namespace paramd::client {
namespace {

constexpr std::size_t kBatchTensors = 1024;

absl::Status StillFinishing() {
  return FailedPrecondition("the last step was interrupted while it waited; call it again first");
}

bool Committed(const v1::Stamp& stamp, const v1::JobView& view) {
  return view.commit().job_id() == stamp.job_id() && view.commit().attempt() == stamp.attempt();
}

// Weights have the first claim on the cache, since a byte of them saves more traffic. Within one
// host there is no traffic to save.
std::size_t RoomForSums(const v1::JobSpec& spec, const Router& router, std::size_t cache_bytes) {
  const bool crosses_network = std::ranges::any_of(router.routes(), [](const v1::Route& route) {
    return route.transport() == NameOf(transport::Kind::kGrpc) ||
           route.transport() == NameOf(transport::Kind::kNccl);
  });
  return crosses_network ? cache_bytes - std::min(cache_bytes, ModelBytes(spec)) : 0;
}

}  // namespace

Slot::Slot(const v1::JobSpec& spec, Session& session, Router& router, const JobOptions& options)
    : session_(session),
      router_(router),
      rank_(options.rank),
      world_size_(options.world_size),
      pace_(router.pace()),
      sums_(options.device, RoomForSums(spec, router, options.cache_bytes),
            pace_.unacknowledged_bytes) {}

void Slot::Succeed(Slot& earlier, const absl::Status& cause) {
  const JobView view = session_.view();
  const MutexLock earlier_lock(earlier.mutex_);
  const MutexLock lock(mutex_);
  earlier.succeeded_ = true;
  elastic_ = earlier.elastic_.load();
  displaced_ =
      absl::IsAlreadyExists(cause) ? FailedPrecondition(cause.message()) : earlier.displaced_;
  claims_to_fetch_ = earlier.claims_to_fetch_ && displaced_.ok();
  aborts_in_a_row_ = earlier.aborts_in_a_row_.load();
  if (!earlier.open_ || !displaced_.ok()) return;
  open_ = {.stamp = earlier.open_->stamp};
  finishing_ = earlier.finishing_ && Committed(open_->stamp, *view);
  if (finishing_) {
    owed_ = view->last();
  } else {
    open_->void_reason =
        absl::StrCat("step ", open_->stamp.step(), " was not applied: ", cause.message());
  }
}

void Slot::Spoil(const std::string& reason) {
  const JobView view = session_.view();
  const MutexLock lock(mutex_);
  Open(*view).void_reason = reason;
}

absl::Status Slot::PrepareToFetch() {
  session_.CountTransfer();
  if (!claims_to_fetch_) return absl::OkStatus();
  absl::Status status = Claim();
  if (!absl::IsAlreadyExists(status) || !session_.ended().ok()) return status;
  claims_to_fetch_ = false;
  return absl::OkStatus();
}

absl::Status Slot::Claim() {
  if (claimed_ || elastic_) return absl::OkStatus();
  {
    const MutexLock lock(mutex_);
    RETURN_IF_ERROR(displaced_);
  }
  v1::TrainerMessage request;
  request.mutable_claim()->set_rank(rank_);
  request.mutable_claim()->set_world_size(world_size_);
  RETURN_IF_ERROR(session_.Call(std::move(request)).status());
  claimed_ = claims_to_fetch_ = true;
  return absl::OkStatus();
}

bool Slot::in_mid_step() const {
  const MutexLock lock(mutex_);
  return open_ && !(elastic_ && open_->tensors.empty());
}

Slot::Contribution& Slot::Open(const v1::JobView& view) {
  if (open_) return *open_;
  Contribution& open = open_.emplace(
      Contribution{.stamp = view.stamp(),
                   .index = rank_,
                   .chunk_counts = std::vector<std::uint64_t>(router_.shard_count())});
  if (view.discards() > discards_) open.void_reason = view.void_reason();
  return open;
}

absl::Status Slot::Scatter(TensorData gradient, Stream* stream) {
  RETURN_IF_ERROR(Claim());
  if (finishing_) return StillFinishing();
  ASSIGN_OR_RETURN(const JobView view, session_.AwaitUsable());
  {
    const MutexLock lock(mutex_);
    if (succeeded_) return session_.ended();
    if (elastic_ && !open_) return FailedPrecondition("gradients need a slot; take the next one");
    Contribution& open = Open(*view);
    session_.CountTransfer();
    session_.set_in_mid_step(true);
    // The attempt is void. Finish says so; failing here would break off backward for nothing.
    if (open.void_reason || open.stamp.attempt() != view->stamp().attempt())
      return absl::OkStatus();
    open.tensors.insert(gradient.tensor);
    ASSIGN_OR_RETURN(std::optional<TensorData> due, sums_.Add(std::move(gradient), stream));
    if (!due || !Enqueue(open, *std::move(due), stream)) return absl::OkStatus();
  }
  return Drain(pace_.unacknowledged_bytes);
}

bool Slot::Enqueue(Contribution& open, TensorData gradient, Stream* stream) {
  if (stream != batch_.stream) Flush(open);
  batch_.stream = stream;
  batch_.ready = stream != nullptr ? stream->Record() : Event();
  batch_.bytes += gradient.memory.view.size();
  batch_.gradients.push_back(std::move(gradient));
  if (batch_.bytes < pace_.batch_bytes && batch_.gradients.size() < kBatchTensors) return false;
  Flush(open);
  return true;
}

void Slot::Flush(Contribution& open) {
  const Batch batch = std::exchange(batch_, {});
  if (batch.gradients.empty()) return;
  sent_.push_back(
      std::make_shared<Sent>(Sent{router_.Scatter(open.stamp, open.scatter_as.value_or(open.index),
                                                  batch.gradients, batch.ready, open.chunk_counts),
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
    session_.CountTransfer();  // A long upload is no hang.
  }
}

void Slot::Reset(std::uint64_t discards) {
  const MutexLock lock(mutex_);
  open_.reset();
  sums_.Clear();
  batch_ = {};
  discards_ = discards;
  finishing_ = leased_ = false;
  session_.set_in_mid_step(false);
}

absl::Status Slot::Discard() {
  if (finishing_) return StillFinishing();
  if (elastic_) {
    return FailedPrecondition("a slot's gradients cannot be dropped; they are cleared after it");
  }
  std::uint64_t count = 0;
  {
    const MutexLock lock(mutex_);
    if (!open_) return absl::OkStatus();
    count = discards_ + 1;
  }
  RETURN_IF_ERROR(Claim());
  v1::TrainerMessage request;
  request.mutable_discard()->set_count(count);
  RETURN_IF_ERROR(session_.Call(std::move(request)).status());
  Reset(count);
  return absl::OkStatus();
}

absl::Status Slot::Abandon() {
  if (finishing_) return StillFinishing();
  if (elastic_) {
    if (!leased_) return absl::OkStatus();
    SendLeave();
    Spoil("the slot was abandoned");
    return absl::OkStatus();
  }
  v1::TrainerMessage request;
  {
    const MutexLock lock(mutex_);
    if (!open_) return absl::OkStatus();
    if (!open_->void_reason) request.mutable_discard()->set_attempt(open_->stamp.attempt());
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
  finish.mutable_data_orders()->insert(report.data_orders.begin(), report.data_orders.end());
  const MutexLock lock(mutex_);
  if (succeeded_) return session_.ended();
  Contribution& open = Open(*view);
  if (open.void_reason) return Aborted(*open.void_reason);
  if (open.index == 0) {
    finish.mutable_changed_buffers()->Add(report.changed_buffers.begin(),
                                          report.changed_buffers.end());
  }
  if (request.ByteSizeLong() > kMaxBufferBytes + kMaxSpecBytes) {
    return InvalidArgument("the trainer's state and buffers are far past their limits");
  }
  ASSIGN_OR_RETURN(std::vector<TensorData> rest, sums_.TakeRest());
  for (TensorData& sum : rest) Enqueue(open, std::move(sum), nullptr);
  Flush(open);
  finish.set_attempt(open.stamp.attempt());
  finish.mutable_chunk_counts()->Assign(open.chunk_counts.begin(), open.chunk_counts.end());
  finish.mutable_tensors()->Add(open.tensors.begin(), open.tensors.end());
  return request;
}

std::optional<v1::StepOutcome> Slot::TakeOwedOutcome() {
  std::optional<v1::StepOutcome> owed;
  {
    const MutexLock lock(mutex_);
    owed.swap(owed_);
  }
  if (owed) Reset(0);
  return owed;
}

absl::StatusOr<v1::StepOutcome> Slot::Finish(const SlotReport& report) {
  if (elastic_) return FailedPrecondition("a trainer that takes slots does not finish steps");
  if (std::optional<v1::StepOutcome> owed = TakeOwedOutcome()) return *std::move(owed);
  absl::StatusOr<v1::StepOutcome> outcome = FinishAttempt(report);
  aborts_in_a_row_ = absl::IsAborted(outcome.status()) ? aborts_in_a_row_ + 1 : 0;
  if (aborts_in_a_row_ < kMaxVoidsInARow) return outcome;
  return FailedPrecondition("giving up after ", aborts_in_a_row_.exchange(0),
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
  session_.set_in_mid_step(false);
  const absl::StatusOr<v1::CoordinatorMessage> reply = session_.Call(*std::move(request));
  if (reply.ok()) {
    Reset(0);
    return reply->outcome();
  }
  const absl::Status& status = reply.status();
  const bool unanswered =
      absl::IsCancelled(status) || absl::IsDeadlineExceeded(status) || status == session_.ended();
  if (unanswered) return status;
  const JobView view = session_.view();
  if (view->stamp().attempt() != attempt) {
    Reset(view->discards());
  } else {
    finishing_ = was_finishing;  // Refused, and the gradients are still there.
  }
  return status;
}

absl::StatusOr<std::optional<SlotTicket>> Slot::Lease(const v1::TrainerMessage::TakeSlot& terms) {
  if (leased_) return FailedPrecondition("the last slot is not finished");
  {
    const MutexLock lock(mutex_);
    if (!elastic_ && open_ && !open_->void_reason) {
      return FailedPrecondition("this trainer has gradients of a step that it has not finished");
    }
    displaced_ = absl::OkStatus();
  }
  Reset(0);
  elastic_ = true;
  claimed_ = claims_to_fetch_ = false;
  v1::TrainerMessage request;
  *request.mutable_take_slot() = terms;
  ASSIGN_OR_RETURN(const v1::CoordinatorMessage reply, session_.Call(std::move(request)));
  const v1::CoordinatorMessage::SlotGrant& grant = reply.slot_grant();
  if (!grant.has_index()) return std::nullopt;
  const MutexLock lock(mutex_);
  if (succeeded_) return session_.ended();
  open_ = {.stamp = grant.stamp(),
           .index = grant.index(),
           .chunk_counts = std::vector<std::uint64_t>(router_.shard_count())};
  if (grant.has_scatter_as()) open_->scatter_as = grant.scatter_as();
  leased_ = true;
  return SlotTicket{.step = grant.stamp().step(), .index = grant.index()};
}

absl::Status Slot::FinishLease(const SlotReport& report) {
  {
    const MutexLock lock(mutex_);
    if (!elastic_ || !open_) return FailedPrecondition("this trainer holds no slot");
  }
  absl::StatusOr<v1::TrainerMessage> request = PrepareFinish(report);
  absl::Status status = request.ok() ? Drain(0) : request.status();
  if (status.ok()) {
    leased_ = false;
    status = session_.Call(*std::move(request)).status();
  }
  if (!absl::IsAborted(status)) RETURN_IF_ERROR(status);
  Reset(0);
  return absl::OkStatus();
}

void Slot::SendLeave() {
  leased_ = false;
  v1::TrainerMessage message;
  message.mutable_leave_slots()->set_in_mid_step(in_mid_step());
  session_.Send(message);
}

void Slot::Leave() {
  if (!elastic_) return;
  SendLeave();
  Reset(0);
  elastic_ = false;
}

}  // namespace paramd::client
