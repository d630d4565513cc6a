// A slot's drafts, and its meetings with the other ranks.
#include <cstring>

#include "client/contents.h"
#include "client/export_cast.h"
#include "client/slot.h"
#include "core/dtype.h"
#include "core/mapping.h"
#include "core/periodic.h"
#include "core/status.h"

namespace paramd::client {
namespace {

using namespace std::chrono_literals;

// Turns `master` into the patch that gives it `weight`'s elements, where they differ from its own
// rounded ones. Returns false if none does.
bool MakePatch(const TensorData& weight, const TensorData& master) {
  constexpr std::size_t kBlockElements = 4096;
  const std::size_t narrow = SizeOf(weight.dtype);
  const std::size_t wide = SizeOf(master.dtype);
  const std::span<const std::byte> wanted = weight.memory.view.HostBytes();
  std::vector<std::byte> rounded(kBlockElements * narrow);
  std::vector<std::byte> widened(kBlockElements * wide);
  bool differs = false;
  for (std::size_t begin = 0; begin * narrow < wanted.size(); begin += kBlockElements) {
    const std::size_t count = std::min(kBlockElements, (wanted.size() / narrow) - begin);
    const std::byte* const given = &wanted[begin * narrow];
    std::byte* const patch = &master.memory.view.HostBytes()[begin * wide];
    if (narrow != wide) {
      Convert(patch, master.dtype, rounded.data(), weight.dtype, count);
      Convert(given, weight.dtype, widened.data(), master.dtype, count);
    }
    if (std::memcmp(narrow == wide ? patch : rounded.data(), given, count * narrow) == 0) {
      std::memset(patch, 0, count * wide);
      continue;
    }
    differs = true;
    const std::byte* const exact = narrow == wide ? given : widened.data();
    std::transform(exact, exact + (count * wide), patch, patch, std::bit_xor());
    for (std::size_t i = 0; narrow != wide && i < count; ++i) {
      // Only float32 is ever the master of another dtype, and that has 16 bits.
      if (std::memcmp(&rounded[2 * i], &given[2 * i], 2) == 0) std::memset(&patch[4 * i], 0, 4);
    }
  }
  return differs;
}

bool IsUnanswered(const absl::Status& status) {
  return absl::IsCancelled(status) || absl::IsDeadlineExceeded(status);
}

}  // namespace

bool Slot::is_closed() const {
  const MutexLock lock(mutex_);
  return is_closed_;
}

absl::StatusOr<v1::CoordinatorMessage::Met> Slot::Attend(const Recovery::Target& target,
                                                         Meet meet) {
  const Meet::Purpose purpose = meet.purpose();
  meet.mutable_so_far()->set_items(recovery_.items());
  {
    const MutexLock lock(mutex_);
    if (retired_) return session_.ended();
    RETURN_IF_ERROR(Describe(target, *meet.mutable_so_far()));
    if (meet.gradients() != 0) meet.set_gradients(gradients_);
    if (std::exchange(was_answered_for_, false)) {
      // An answer was wrong if more gradients follow it, and would be wrong again.
      grace_ = purpose == Meet::SCATTER ? std::chrono::milliseconds(24h)
               : purpose == Meet::READ  ? kUsualGrace
                                        : 0ms;
    }
    is_closed_ |= purpose == Meet::READ || purpose == Meet::UPDATE;
    is_attending_ = true;
  }
  v1::TrainerMessage request;
  *request.mutable_meet() = std::move(meet);
  absl::Status sent = Drain(0);
  if (sent.ok() && purpose != Meet::READ) sent = AwaitReads();
  absl::StatusOr<v1::CoordinatorMessage> reply = sent.ok() ? AwaitOthers(std::move(request)) : sent;
  // Nobody can tell whether an interrupted meeting has changed the sums or the drafts.
  if (IsUnanswered(reply.status()) && purpose != Meet::READ) {
    v1::TrainerMessage discard;
    discard.mutable_discard()->set_attempt(target.stamp.attempt());
    static_cast<void>(session_.Ask(std::move(discard)).Poll(2s));
  }
  const MutexLock lock(mutex_);
  is_attending_ = false;
  if (!reply.ok()) return reply.status();
  return std::move(*reply->mutable_met());
}

absl::Status Slot::Conclude(const absl::Status& failure) {
  if (absl::IsUnavailable(failure) || !session_.ended().ok()) return failure;
  absl::Status status = recovery_.OnMeetingRefused(failure);
  TidyUp();
  return status;
}

absl::StatusOr<v1::CoordinatorMessage::Met> Slot::CloseSums(const SumsQuery& query) {
  if (recovery_.standing().role == Role::kElastic) {
    return FailedPrecondition("a slot has only its own part of the gradients");
  }
  RETURN_IF_ERROR(Claim());
  RETURN_IF_ERROR(session_.AwaitUsable().status());
  RETURN_IF_ERROR(AwaitDeputy());
  const absl::StatusOr<Recovery::Target> target = recovery_.PrepareFinish();
  if (!target.ok()) {
    TidyUp();
    return target.status();
  }
  session_.set_in_mid_step(true);
  Meet meet;
  meet.set_purpose(query.updates ? Meet::UPDATE : Meet::READ);
  *meet.mutable_norms() = query.norms;
  meet.mutable_offers()->Add(query.offers.begin(), query.offers.end());
  meet.set_gradients(query.may_be_alone ? 1 : 0);
  absl::StatusOr<v1::CoordinatorMessage::Met> met = Attend(*target, std::move(meet));
  return met.ok() ? met : Conclude(met.status());
}

absl::Status Slot::Read(const std::vector<TensorData>& into) {
  const absl::StatusOr<Recovery::Target> target = recovery_.PrepareFinish();
  if (!target.ok()) {
    TidyUp();
    return target.status();
  }
  session_.CountTransfer();
  const StepClock::Span span(clock_, StepClock::Wait::kUpdate);
  v1::Stamp stamp = target->stamp;
  const JobView view = session_.view();
  stamp.set_version(view->stamp().version());
  absl::Status status = session_.waiter().Wait(router_.Gather(stamp, into, Event()));
  if (!absl::IsAborted(status)) return status;
  // The coordinator says why, in a view that is on its way unless it has come.
  if (view->stamp().attempt() == stamp.attempt()) {
    RETURN_IF_ERROR(session_.AwaitUsable(view->serial()).status());
  }
  return Conclude(Aborted(session_.view()->void_reason()));
}

absl::Status Slot::Reopen(const std::vector<v1::GradientEdit>& edits) {
  RETURN_IF_ERROR(Claim());
  RETURN_IF_ERROR(AwaitDeputy());
  ASSIGN_OR_RETURN(const std::optional<Recovery::Target> target, recovery_.AdmitGradient());
  Meet meet;
  meet.set_purpose(Meet::SCATTER);
  meet.mutable_so_far()->mutable_edits()->Add(edits.begin(), edits.end());
  // A fault interrupts no pass, and the finish reports it.
  const absl::Status status = target ? Attend(*target, std::move(meet)).status() : absl::OkStatus();
  if (!absl::IsAborted(status)) RETURN_IF_ERROR(status);
  const MutexLock lock(mutex_);
  is_closed_ = false;
  for (const v1::GradientEdit& edit : edits) {
    if (edit.drops()) tensors_.erase(edit.tensor());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<v1::Stamp>> Slot::AdmitDraft() {
  RETURN_IF_ERROR(Claim());
  {
    const MutexLock lock(mutex_);
    if (retired_) return session_.ended();
    is_drafting_ = true;
  }
  RETURN_IF_ERROR(AwaitDeputy());
  ASSIGN_OR_RETURN(const JobView view, session_.AwaitUsable());
  ASSIGN_OR_RETURN(std::optional<Recovery::Target> target, recovery_.AdmitGradient());
  session_.set_in_mid_step(true);
  if (!target) return std::nullopt;
  // Patches may have committed since the slot began.
  target->stamp.set_version(view->stamp().version());
  return target->stamp;
}

absl::Status Slot::SendDraft(const v1::Stamp& stamp, const TensorData& draft) {
  {
    const MutexLock lock(mutex_);
    drafts_.push_back(DraftOf(draft));
  }
  const StepClock::Span span(clock_, StepClock::Wait::kUpdate);
  scattered_bytes_ += draft.memory.view.size();
  absl::Status status = session_.waiter().Wait(router_.Write(stamp, {&draft, 1}));
  if (status.ok() || absl::IsUnavailable(status)) return status;
  // Half a draft must never commit. The finish reports that the attempt is void.
  v1::TrainerMessage discard;
  discard.mutable_discard()->set_attempt(stamp.attempt());
  static_cast<void>(session_.Ask(std::move(discard)).Poll(2s));
  return absl::IsAborted(status) ? absl::OkStatus() : Conclude(status);
}

absl::Status Slot::Patch(const TensorData& weight) {
  ASSIGN_OR_RETURN(const std::optional<v1::Stamp> stamp, AdmitDraft());
  if (!stamp) return absl::OkStatus();
  TensorData patch{weight.tensor, v1::MASTER};
  ASSIGN_OR_RETURN(patch.dtype, PartDType(spec_, weight.tensor, v1::MASTER));
  ASSIGN_OR_RETURN(patch.memory, MapPrivate(weight.memory.view.size() / SizeOf(weight.dtype) *
                                            SizeOf(patch.dtype)));
  const absl::Status read = session_.waiter().Wait(router_.Gather(*stamp, {&patch, 1}, Event()));
  if (absl::IsAborted(read)) return absl::OkStatus();  // The attempt is void.
  RETURN_IF_ERROR(read);
  patch.part = v1::PATCH;
  return MakePatch(weight, patch) ? SendDraft(*stamp, patch) : absl::OkStatus();
}

absl::Status Slot::SendUpdate(const TensorData& draft) {
  ASSIGN_OR_RETURN(const std::optional<v1::Stamp> stamp, AdmitDraft());
  return stamp ? SendDraft(*stamp, draft) : absl::OkStatus();
}

absl::Status Slot::CommitPatches(bool lends) {
  RETURN_IF_ERROR(Claim());
  const absl::StatusOr<Recovery::Target> target = recovery_.PrepareFinish();
  if (!target.ok()) {
    TidyUp();
    return target.status();
  }
  Meet meet;
  meet.set_purpose(Meet::WRITE);
  meet.set_lends(lends);
  if (const auto met = Attend(*target, std::move(meet)); !met.ok()) return Conclude(met.status());
  bool has_gradients = false;
  {
    const MutexLock lock(mutex_);
    drafts_.clear();
    if (lends) return absl::OkStatus();  // In mid-step, losing this rank releases the others.
    is_drafting_ = false;
    has_gradients = gradients_ > 0;
  }
  if (!has_gradients) recovery_.OnPatchesCommitted();
  TidyUp();
  return absl::OkStatus();
}

absl::Status Slot::Grow(const v1::JobSpec& spec) {
  if (recovery_.standing().role == Role::kElastic || recovery_.in_mid_step()) {
    return FailedPrecondition("a job grows only between the steps of fixed ranks");
  }
  RETURN_IF_ERROR(Claim());
  RETURN_IF_ERROR(AwaitDeputy());
  absl::Status status;
  for (int tries = 0; tries < kMaxVoidsInARow; ++tries) {
    ASSIGN_OR_RETURN(const JobView view, session_.AwaitUsable());
    Meet meet;
    meet.set_purpose(Meet::GROW);
    *meet.mutable_spec() = spec;
    status = Attend({view->stamp(), rank_, rank_}, std::move(meet)).status();
    if (!absl::IsAborted(status)) break;
  }
  return status;
}

absl::Status Slot::AwaitDeputy() {
  session_.CountTransfer();  // From here on, the deputy sees that the rank is not idle.
  std::optional<transport::Completion> absence;
  {
    const MutexLock lock(mutex_);
    absence = absence_;
  }
  if (!absence) return absl::OkStatus();
  absl::Status status = session_.waiter().Wait(*absence);
  if (IsUnanswered(status)) return status;
  const MutexLock lock(mutex_);
  absence_.reset();
  return absl::OkStatus();
}

void Slot::Deputise() {
  using Clock = std::chrono::steady_clock;
  while (const std::optional<Summons> summons = session_.AwaitSummons()) {
    std::uint64_t transfers = session_.transfers();
    Clock::time_point idle_since = Clock::now();
    while (SleepUnlessStopped(20ms, session_.end_token()) && !session_.is_summoned() &&
           session_.view()->stamp().attempt() == summons->attempt()) {
      if (std::exchange(transfers, session_.transfers()) != transfers) idle_since = Clock::now();
      if (TryToAnswer(*summons, transfers, Clock::now() - idle_since)) break;
    }
  }
}

bool Slot::TryToAnswer(const Summons& summons, std::uint64_t transfers,
                       std::chrono::steady_clock::duration idle) {
  v1::TrainerMessage request;
  Meet& meet = *request.mutable_meet();
  meet.set_purpose(summons.purpose());
  meet.set_answers(summons.number());
  Pending gradients;
  {
    const MutexLock lock(mutex_);
    if (retired_ || is_attending_ || is_drafting_) return true;
    if (session_.transfers() != transfers) return false;
    if (summons.purpose() == Meet::WRITE) {
      if (idle < kUsualGrace) return false;
      meet.mutable_so_far()->set_attempt(summons.attempt());
      meet.mutable_so_far()->mutable_chunk_counts()->Resize(static_cast<int>(chunk_counts_.size()),
                                                            0);
      absence_ = session_.Ask(std::move(request));
      return true;
    }
    if (is_closed_) return true;
    const std::optional<Recovery::Target> target = recovery_.TargetIn(summons.attempt());
    // A rank with fewer gradients is probably loading its next batch, but may have used less.
    const auto grace = gradients_ < summons.gradients() ? std::max(grace_, kLongGrace) : grace_;
    if (!target || idle <= grace) return false;
    if (!Describe(*target, *meet.mutable_so_far()).ok()) return true;
    meet.mutable_so_far()->set_items(recovery_.items());
    is_closed_ = was_answered_for_ = true;
    for (const auto& sent : sent_)
      gradients.insert(gradients.end(), sent->done.begin(), sent->done.end());
  }
  for (const transport::Completion& part : gradients) {
    if (!part.Wait().ok()) return true;
  }
  session_.Ask(std::move(request));
  return true;
}

}  // namespace paramd::client
