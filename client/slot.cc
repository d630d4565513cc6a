#include "client/slot.h"

#include <algorithm>

#include "core/status.h"

namespace paramd::client {
namespace {

constexpr std::size_t kBatchTensors = 1024;

// Weights have priority in the cache, since a byte of them saves more traffic. Within one host
// there is no traffic to save.
std::size_t RoomForSums(const v1::JobSpec& spec, const Router& router, std::size_t cache_bytes) {
  return router.scatters_over_network() ? cache_bytes - std::min(cache_bytes, ModelBytes(spec)) : 0;
}

Circumstances CircumstancesOf(const v1::JobSpec& spec, const Router& router,
                              const JobOptions& options, std::size_t cache_bytes,
                              bool state_is_offloaded) {
  Circumstances trainer{.model_bytes = ModelBytes(spec),
                        .cache_bytes = cache_bytes,
                        .reaches_shards_by_network = router.scatters_over_network(),
                        .uses_relays = router.uses_relays(),
                        .has_other_ranks = options.world_size > 1,
                        .state_is_offloaded = state_is_offloaded};
  for (const v1::TensorSpec& tensor : spec.tensors()) {
    if (tensor.trainable()) trainer.sum_bytes += ElementCount(tensor) * sizeof(float);
    trainer.runs_optimizer |= tensor.updated_by_trainers();
  }
  return trainer;
}

}  // namespace

Slot::Slot(const v1::JobSpec& spec, Session& session, Router& router, Recovery& recovery,
           StepClock& clock, const JobOptions& options, std::size_t cache_bytes,
           bool state_is_offloaded)
    : spec_(spec),
      session_(session),
      router_(router),
      recovery_(recovery),
      clock_(clock),
      circumstances_(CircumstancesOf(spec, router, options, cache_bytes, state_is_offloaded)),
      rank_(options.rank),
      world_size_(options.world_size),
      pace_(router.pace()),
      is_on_gpu_(!options.device->id().is_host()),
      chunk_counts_(router.shard_count()),
      sums_(options.device, RoomForSums(spec, router, cache_bytes), pace_.unacknowledged_bytes) {
  if (world_size_ > 1) deputy_ = std::thread(&Slot::Deputise, this);
}

Slot::~Slot() {
  session_.Break(absl::CancelledError("the connection was closed"));
  if (deputy_.joinable()) deputy_.join();
}

void Slot::Retire() {
  const MutexLock lock(mutex_);
  retired_ = true;
}

Footing Slot::BeginRead(Stream* stream) {
  const Phase phase = recovery_.standing().phase;
  const bool holds_step = claimed_ ? phase < Phase::kFinishing : recovery_.holds_lease();
  if (!holds_step || !session_.ended().ok()) return Footing::kNone;
  if (phase == Phase::kIdle || stream == nullptr || !is_on_gpu_) return Footing::kHoldsStep;
  const MutexLock lock(mutex_);
  reading_streams_.insert(stream);
  return Footing::kInPass;
}

absl::Status Slot::AwaitReads() {
  std::vector<Event> ends;
  {
    const MutexLock lock(mutex_);
    for (Stream* stream : reading_streams_) ends.push_back(stream->Record());
  }
  for (const Event& end : ends) RETURN_IF_ERROR(session_.waiter().Wait(end));
  const MutexLock lock(mutex_);
  reading_streams_.clear();
  return absl::OkStatus();
}

absl::Status Slot::PrepareToFetch() {
  RETURN_IF_ERROR(AwaitDeputy());
  if (claimed_ || !recovery_.claims_to_read()) return absl::OkStatus();
  absl::Status status = Claim();
  if (!absl::IsAlreadyExists(status) || !session_.ended().ok()) return status;
  recovery_.OnRankUnavailable();
  return absl::OkStatus();
}

absl::Status Slot::Claim() {
  if (claimed_ || recovery_.standing().role == Role::kElastic) return absl::OkStatus();
  RETURN_IF_ERROR(recovery_.CheckMayClaim());
  v1::TrainerMessage request;
  request.mutable_claim()->set_rank(rank_);
  request.mutable_claim()->set_world_size(world_size_);
  // A claim is refused once if a step was taken without it, and for as long as one is committing.
  std::optional<std::uint64_t> refused_under;
  for (;;) {
    const std::uint64_t serial = session_.view()->serial();
    absl::Status status = session_.Call(request).status();
    if (status.ok()) break;
    if (!absl::IsAborted(status)) return status;
    if (refused_under == serial) RETURN_IF_ERROR(session_.AwaitUsable(serial).status());
    refused_under = serial;
  }
  recovery_.OnClaimed(/*was_late=*/refused_under.has_value());
  claimed_ = true;
  return absl::OkStatus();
}

absl::Status Slot::Scatter(TensorData gradient, Stream* stream) {
  RETURN_IF_ERROR(Claim());
  RETURN_IF_ERROR(session_.AwaitUsable().status());
  RETURN_IF_ERROR(AwaitDeputy());
  if (is_closed()) RETURN_IF_ERROR(Reopen({}));
  {
    const MutexLock lock(mutex_);
    if (retired_) return session_.ended();
    ASSIGN_OR_RETURN(const std::optional<Recovery::Target> target, recovery_.AdmitGradient());
    ++gradients_;
    session_.set_in_mid_step(true);
    if (!target) return absl::OkStatus();
    const StepClock::Span span(clock_, StepClock::Wait::kGradients);
    tensors_.insert(gradient.tensor);
    ASSIGN_OR_RETURN(std::optional<TensorData> due, sums_.Add(std::move(gradient), stream));
    if (!due || !Enqueue(*target, *std::move(due), stream)) return absl::OkStatus();
  }
  return Drain(pace_.unacknowledged_bytes);
}

bool Slot::Enqueue(const Recovery::Target& target, TensorData gradient, Stream* stream) {
  if (stream != batch_.stream) Flush(target);
  batch_.stream = stream;
  batch_.ready = stream != nullptr ? stream->Record() : Event();
  batch_.bytes += gradient.memory.view.size();
  batch_.gradients.push_back(std::move(gradient));
  if (batch_.bytes < pace_.batch_bytes && batch_.gradients.size() < kBatchTensors) return false;
  Flush(target);
  return true;
}

void Slot::Flush(const Recovery::Target& target) {
  const Batch batch = std::exchange(batch_, {});
  if (batch.gradients.empty()) return;
  Pending done =
      router_.Scatter(target.stamp, target.scatter_as, batch.gradients, batch.ready, chunk_counts_);
  sent_.push_back(std::make_shared<Sent>(Sent{std::move(done), batch.bytes, batch.ready}));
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
      const absl::Status status = AwaitAcknowledgement(part, oldest->ready);
      if (!absl::IsAborted(status)) RETURN_IF_ERROR(status);
    }
    // A long upload counts as progress, so that it is not taken for a hang.
    session_.CountTransfer();
  }
}

absl::Status Slot::AwaitAcknowledgement(const transport::Completion& part, const Event& ready) {
  // Until a GPU has made the gradients, the time is its computing.
  RETURN_IF_ERROR(session_.waiter().Wait([&](std::chrono::milliseconds /*longest*/) {
    return ready.Reached() ? absl::OkStatus() : part.Poll(std::chrono::milliseconds(1));
  }));
  const StepClock::Span span(clock_, StepClock::Wait::kGradients);
  return session_.waiter().Wait(part);
}

absl::StatusOr<v1::CoordinatorMessage> Slot::AwaitOthers(v1::TrainerMessage request) {
  std::optional<StepClock::Span> span;
  // The rank itself is busy with something else while its deputy waits.
  if (!request.meet().answers()) span.emplace(clock_, StepClock::Wait::kOthers);
  return session_.Call(std::move(request));
}

std::string Slot::AdviceFor(const v1::StepTime& time) const {
  Circumstances trainer = circumstances_;
  trainer.is_elastic = recovery_.standing().role == Role::kElastic;
  return Advise(time, trainer);
}

std::optional<Timing> Slot::timing() const {
  const std::optional<v1::StepTime> latest = clock_.latest();
  const std::optional<v1::StepTime> mean = clock_.mean();
  if (!latest || !mean) return std::nullopt;
  return Timing{*latest, AdviceFor(*mean)};
}

void Slot::TidyUp() {
  if (recovery_.standing().phase >= Phase::kBackward) return;
  const MutexLock lock(mutex_);
  std::ranges::fill(chunk_counts_, 0);
  tensors_.clear();
  drafts_.clear();
  gradients_ = 0;
  is_drafting_ = is_closed_ = was_answered_for_ = false;
  reading_streams_.clear();  // A void slot's reads matter to nobody, and its stream may be stuck.
  sums_.Clear();
  batch_ = {};
  session_.set_in_mid_step(false);
}

absl::Status Slot::Discard() {
  ASSIGN_OR_RETURN(std::optional<v1::TrainerMessage> request, recovery_.PrepareDiscard());
  if (!request) return absl::OkStatus();
  RETURN_IF_ERROR(Claim());
  RETURN_IF_ERROR(AwaitReads());
  if (is_closed()) RETURN_IF_ERROR(Reopen({}));  // Slower ranks may still be reading.
  RETURN_IF_ERROR(session_.Call(*std::move(request)).status());
  recovery_.OnDiscarded();
  TidyUp();
  return absl::OkStatus();
}

absl::Status Slot::Abandon() {
  ASSIGN_OR_RETURN(std::optional<v1::TrainerMessage> request, recovery_.PrepareAbandon());
  if (request && request->has_leave_slots()) {
    session_.Send(*request);
  } else if (request) {
    RETURN_IF_ERROR(session_.Call(*std::move(request)).status());
  }
  recovery_.OnAbandoned();
  TidyUp();
  return absl::OkStatus();
}

absl::Status Slot::Describe(const Recovery::Target& target, v1::TrainerMessage::Finish& finish) {
  ASSIGN_OR_RETURN(std::vector<TensorData> rest, sums_.TakeRest());
  for (TensorData& sum : rest) Enqueue(target, std::move(sum), nullptr);
  Flush(target);
  finish.set_attempt(target.stamp.attempt());
  finish.mutable_chunk_counts()->Assign(chunk_counts_.begin(), chunk_counts_.end());
  finish.set_relayed(router_.uses_relays());
  finish.mutable_tensors()->Add(tensors_.begin(), tensors_.end());
  finish.mutable_drafts()->Add(drafts_.begin(), drafts_.end());
  return absl::OkStatus();
}

absl::StatusOr<v1::TrainerMessage> Slot::SendRest(const SlotReport& report) {
  RETURN_IF_ERROR(session_.AwaitUsable().status());
  RETURN_IF_ERROR(AwaitDeputy());
  v1::TrainerMessage request;
  v1::TrainerMessage::Finish& finish = *request.mutable_finish();
  finish.mutable_settings()->mutable_groups()->Add(report.groups.begin(), report.groups.end());
  finish.mutable_settings()->set_max_grad_norm(report.max_grad_norm);
  finish.mutable_settings()->set_loss_scale(report.loss_scale);
  finish.set_items(report.items);
  finish.mutable_edits()->Add(report.edits.begin(), report.edits.end());
  finish.set_trainer_state(report.trainer_state);
  finish.mutable_data_orders()->insert(report.data_orders.begin(), report.data_orders.end());
  *finish.mutable_figures() = report.figures;
  if (const std::optional<v1::StepTime> mean = clock_.mean()) {
    *finish.mutable_figures()->mutable_time() = *mean;
    finish.mutable_figures()->set_advice(AdviceFor(*mean));
  }
  {
    const MutexLock lock(mutex_);
    if (retired_) return session_.ended();
    ASSIGN_OR_RETURN(const Recovery::Target target, recovery_.PrepareFinish());
    if (target.slot == 0) {
      finish.mutable_changed_buffers()->Add(report.changed_buffers.begin(),
                                            report.changed_buffers.end());
    }
    if (request.ByteSizeLong() > kMaxBufferBytes + kMaxSpecBytes) {
      return InvalidArgument("the trainer's state and buffers are far past their limits");
    }
    RETURN_IF_ERROR(Describe(target, finish));
    if (was_answered_for_) grace_ = {};  // The rank had indeed sent all of its gradients.
  }
  RETURN_IF_ERROR(Drain(0));
  RETURN_IF_ERROR(AwaitReads());
  const MutexLock lock(mutex_);
  if (retired_) return session_.ended();
  RETURN_IF_ERROR(recovery_.SendFinish());
  session_.set_in_mid_step(false);
  return request;
}

absl::StatusOr<v1::StepOutcome> Slot::Finish(const SlotReport& report) {
  if (recovery_.standing().role == Role::kElastic) {
    return FailedPrecondition("a trainer that takes slots does not finish steps");
  }
  absl::StatusOr<v1::StepOutcome> outcome = FinishRank(report);
  TidyUp();
  return outcome;
}

absl::StatusOr<v1::StepOutcome> Slot::FinishRank(const SlotReport& report) {
  if (std::optional<v1::StepOutcome> owed = recovery_.TakeOutcome()) return *std::move(owed);
  RETURN_IF_ERROR(Claim());
  ASSIGN_OR_RETURN(v1::TrainerMessage request, SendRest(report));
  const absl::StatusOr<v1::CoordinatorMessage> reply = AwaitOthers(std::move(request));
  if (reply.ok()) {
    clock_.ChargeToUpdate(reply->commit_seconds());
    clock_.Lap();
    recovery_.OnCommit(reply->outcome());
    return reply->outcome();
  }
  const absl::Status& status = reply.status();
  const bool unanswered =
      absl::IsCancelled(status) || absl::IsDeadlineExceeded(status) || status == session_.ended();
  return unanswered ? status : recovery_.OnRefusal(status);
}

absl::StatusOr<std::optional<SlotTicket>> Slot::Lease(const v1::TrainerMessage::TakeSlot& terms) {
  RETURN_IF_ERROR(recovery_.PrepareLease());
  claimed_ = false;
  TidyUp();
  v1::TrainerMessage request;
  *request.mutable_take_slot() = terms;
  ASSIGN_OR_RETURN(const v1::CoordinatorMessage reply, AwaitOthers(std::move(request)));
  clock_.ChargeToUpdate(reply.commit_seconds());
  const v1::CoordinatorMessage::SlotGrant& grant = reply.slot_grant();
  if (!grant.has_index()) return std::nullopt;
  const MutexLock lock(mutex_);
  if (retired_) return session_.ended();
  recovery_.OnLease(grant);
  return SlotTicket{.step = grant.stamp().step(), .index = grant.index()};
}

absl::Status Slot::FinishLease(const SlotReport& report) {
  if (recovery_.standing().role != Role::kElastic) {
    return FailedPrecondition("this trainer holds no slot");
  }
  absl::StatusOr<v1::TrainerMessage> request = SendRest(report);
  absl::Status status =
      request.ok() ? session_.Call(*std::move(request)).status() : request.status();
  if (!status.ok() && !absl::IsAborted(status)) return status;
  clock_.Lap();
  recovery_.OnLeaseEnded();
  TidyUp();
  return absl::OkStatus();
}

void Slot::Leave() {
  AwaitReads().IgnoreError();  // Once the slot is left, others may commit.
  if (const std::optional<v1::TrainerMessage> message = recovery_.LeaveSlots()) {
    session_.Send(*message);
    TidyUp();
  }
}

}  // namespace paramd::client
