#include "client/recovery.h"

#include <limits>
#include <utility>

#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::client {
namespace {

constexpr const char* kAfterForward = " after this step's forward pass began";
constexpr const char* kAfterBatch = ", perhaps after this batch was chosen";
constexpr const char* kAfterAttach = " after this trainer attached";

absl::Status StillFinishing() {
  return FailedPrecondition("the last step was interrupted while it waited; call it again first");
}

// A patch is a loop's own change to a weight. This count grows when JobView.patched announces one,
// and again when that one commits.
std::uint64_t PatchCount(const v1::JobView& view) {
  const bool is_announced = view.patched() > view.stamp().version();
  return (2 * view.patched()) - (is_announced ? 1 : 0);
}

}  // namespace

Recovery::Recovery(const std::string& job, bool trains, std::uint32_t rank)
    : job_(absl::StrCat("job ", Quoted(job))),
      trains_(trains),
      rank_(rank),
      role_(trains ? Role::kRank : Role::kFollower),
      claims_to_read_(trains) {}

Recovery::StepId Recovery::StepOf(const v1::JobView& view) {
  return {view.stamp().step(), view.commit().job_id(), view.commit().attempt()};
}

void Recovery::OnView(JobView view) {
  const MutexLock lock(mutex_);
  const JobView before = std::exchange(view_, std::move(view));
  if (role_ == Role::kFollower && PatchCount(*view_) != PatchCount(*before)) ++rewrites_;
  // A write or a restore sends one view as it begins, and another as it ends.
  if (view_->revision() != before->revision() || before->writing()) {
    ++rewrites_;
    NoteChange(IsBehind() ? absl::StrCat(job_, " was restored to step ", view_->stamp().step())
                          : absl::StrCat(job_, " was written to or restored"),
               Lag::kRestored);
  } else if (role_ == Role::kFollower && StepOf(*view_) != StepOf(*before)) {
    NoteChange(absl::StrCat(job_, " took a step"), lag_);
  }
}

void Recovery::NoteChange(std::string description, Lag lag) {
  last_change_ = std::move(description);
  if (IsBehind()) lag_ = lag;
  // The coordinator alone voids an elastic slot, which it then leases again.
  if (role_ != Role::kElastic && phase_ != Phase::kIdle) outdated_ = kAfterForward;
}

void Recovery::Become(Role role) {
  // Only a follower's revision counts patches, and it must not fall back.
  if (role_ == Role::kFollower) earlier_revisions_ += PatchCount(*view_);
  role_ = role;
}

absl::Status Recovery::OnRejoin(JobView view, const absl::Status& cause) {
  const MutexLock lock(mutex_);
  const JobView before = std::exchange(view_, std::move(view));
  // The break and the rejoining count as one each; see Attachment::revisions.
  earlier_revisions_ += before->revision() + PatchCount(*before) + 2;

  const bool committed = SettleContribution(cause);
  const StepId left = StepOf(*before);
  const StepId found = StepOf(*view_);
  const bool lost_steps = found.number <= left.number && found != left;
  // A job that has this trainer's last step also has the writes before it.
  const bool is_same_memory = view_->stamp().job_id() == before->stamp().job_id() &&
                              (before->writing() || view_->revision() >= before->revision());
  const bool lost_write = !committed && before->unsaved_write() && !is_same_memory;
  // Loading a job from its head makes the first revision of its new memory.
  const bool was_loaded = view_->stamp().job_id() != before->stamp().job_id();
  const bool was_written =
      before->writing() || view_->revision() != (was_loaded ? 1 : before->revision());
  // New memory does not tell what the steps that this trainer missed have patched.
  const bool may_be_patched = was_loaded ? found != left || view_->patched() != 0
                                         : PatchCount(*view_) != PatchCount(*before);
  if (was_written || lost_steps || lost_write || (role_ == Role::kFollower && may_be_patched)) {
    ++rewrites_;
  }
  absl::Status rollback;
  if (lost_steps || lost_write) {
    rollback = Aborted(cause.message(), "; ", job_, " was rolled back from step ", left.number,
                       " to its snapshot of step ", found.number,
                       lost_write ? ", which lacks the weights that were written since" : "");
    if (trains_ || lost_write) rollback_ = rollback;
    write_is_lost_ |= lost_write;
  }
  NoteChange(std::string((rollback.ok() ? cause : rollback).message()), Lag::kOutage);

  if (absl::IsAlreadyExists(cause)) {
    displaced_ = FailedPrecondition(cause.message());
    claims_to_read_ = false;
  }
  if (!displaced_.ok()) EndSlot(0);
  return rollback;
}

// The shards drop a lost trainer's gradients, unless their step was sealed and so committed.
bool Recovery::SettleContribution(const absl::Status& cause) {
  discards_ = 0;
  if (!contribution_ || phase_ == Phase::kCommitted) return false;
  const v1::Stamp& stamp = contribution_->target.stamp;
  const bool committed =
      view_->commit().job_id() == stamp.job_id() && view_->commit().attempt() == stamp.attempt();
  if (role_ == Role::kRank && phase_ == Phase::kFinishing && committed) {
    phase_ = Phase::kCommitted;
    outcome_ = view_->last();
    return true;
  }
  phase_ = Phase::kBackward;
  contribution_ = {
      .target = contribution_->target,
      .void_reason = absl::StrCat("step ", stamp.step(), " was not applied: ", cause.message())};
  return false;
}

void Recovery::OnOwnChange() {
  const MutexLock lock(mutex_);
  if (!contribution_) EndSlot(discards_);
}

void Recovery::OnCaughtUp(std::uint64_t step, const v1::CommitId& commit) {
  const MutexLock lock(mutex_);
  StandAt({step, commit.job_id(), commit.attempt()});
}

void Recovery::StandAt(const StepId& step) {
  stands_at_ = step;
  if (!IsBehind()) lag_ = Lag::kMissedSteps;
}

absl::Status Recovery::TakeRollback() {
  const MutexLock lock(mutex_);
  write_is_lost_ = false;
  return std::exchange(rollback_, {});
}

absl::Status Recovery::TakeLostWrite() {
  const MutexLock lock(mutex_);
  const absl::Status rollback = std::exchange(rollback_, {});
  return std::exchange(write_is_lost_, false) ? rollback : absl::OkStatus();
}

absl::Status Recovery::CheckMayClaim() const {
  const MutexLock lock(mutex_);
  return displaced_;
}

void Recovery::OnClaimed(bool was_late) {
  const MutexLock lock(mutex_);
  claims_to_read_ = true;
  if (!was_late || (stands_at_ && !IsBehind())) return;
  ++earlier_revisions_;
  ++rewrites_;
  if (outdated_ != nullptr || (stands_at_ && phase_ == Phase::kIdle)) return;
  last_change_ = absl::StrCat(job_, " took a step");
  outdated_ = kAfterAttach;
}

void Recovery::OnRankUnavailable() {
  const MutexLock lock(mutex_);
  claims_to_read_ = false;
}

bool Recovery::claims_to_read() const {
  const MutexLock lock(mutex_);
  return claims_to_read_;
}

void Recovery::BeginForward() {
  const MutexLock lock(mutex_);
  if (!trains_ || role_ == Role::kElastic || phase_ != Phase::kIdle) return;
  phase_ = Phase::kForward;
  has_begun_forward_ = true;
  // A follower may yet catch up with steps that it has missed, since it chose no data by them.
  if (!IsBehind() || (role_ == Role::kFollower && lag_ == Lag::kMissedSteps)) return;
  if (lag_ == Lag::kMissedSteps) last_change_ = absl::StrCat(job_, " took a step");
  outdated_ = lag_ == Lag::kMissedSteps ? kAfterAttach : kAfterBatch;
}

Recovery::Contribution& Recovery::Open() {
  if (contribution_) return *contribution_;
  Contribution& open =
      contribution_.emplace(Contribution{.target = {view_->stamp(), rank_, rank_}});
  // Another rank has discarded the attempt that this one believes it is working on.
  if (view_->discards() > discards_) open.void_reason = view_->void_reason();
  return open;
}

absl::StatusOr<std::optional<Recovery::Target>> Recovery::AdmitGradient() {
  const MutexLock lock(mutex_);
  if (phase_ >= Phase::kFinishing) return StillFinishing();
  if (role_ == Role::kElastic && !contribution_) {
    return FailedPrecondition("gradients need a slot; take the next one");
  }
  Contribution& open = Open();
  phase_ = Phase::kBackward;
  // Ranks that have heard of the rollback may have begun again, and these would void their attempt.
  if (!rollback_.ok()) open.void_reason = std::string(rollback_.message());
  if (IsVoid() || open.target.stamp.attempt() != view_->stamp().attempt()) return std::nullopt;
  open.has_gradients = true;
  return open.target;
}

absl::StatusOr<std::optional<v1::TrainerMessage>> Recovery::PrepareDiscard() const {
  const MutexLock lock(mutex_);
  if (phase_ >= Phase::kFinishing) return StillFinishing();
  if (role_ == Role::kElastic) {
    return FailedPrecondition("a slot's gradients cannot be dropped; they are cleared after it");
  }
  if (!contribution_) return std::nullopt;
  v1::TrainerMessage request;
  request.mutable_discard()->set_count(discards_ + 1);
  return request;
}

// The forward pass stands, since a loop may clear its gradients between forward and backward.
void Recovery::OnDiscarded() {
  const MutexLock lock(mutex_);
  contribution_.reset();
  phase_ = Phase::kForward;
  ++discards_;
}

absl::StatusOr<std::optional<v1::TrainerMessage>> Recovery::PrepareAbandon() const {
  const MutexLock lock(mutex_);
  if (role_ == Role::kElastic) return HoldsLease() ? std::optional(LeaveMessage()) : std::nullopt;
  if (phase_ >= Phase::kFinishing) return StillFinishing();
  if (!contribution_ || !contribution_->has_gradients) return std::nullopt;
  v1::TrainerMessage request;
  request.mutable_discard()->set_attempt(contribution_->target.stamp.attempt());
  return request;
}

void Recovery::OnAbandoned() {
  const MutexLock lock(mutex_);
  if (role_ != Role::kElastic) {
    EndSlot(contribution_ ? view_->discards() : discards_);
  } else if (contribution_) {
    contribution_->void_reason = "the slot was abandoned";
  }
}

absl::Status Recovery::OnMeetingRefused(const absl::Status& refusal) {
  const MutexLock lock(mutex_);
  if (!contribution_ || contribution_->target.stamp.attempt() != view_->stamp().attempt()) {
    EndSlot(view_->discards());
  }
  return absl::IsAborted(refusal) ? CountAbort(refusal) : refusal;
}

void Recovery::OnPatchesCommitted() {
  const MutexLock lock(mutex_);
  contribution_.reset();
  phase_ = has_begun_forward_ ? Phase::kForward : Phase::kIdle;
}

void Recovery::OnGrown(const Standing& before) {
  const MutexLock lock(mutex_);
  if (!before.is_void && before.rewrites == rewrites_ && !contribution_ && !IsBehind()) {
    outdated_ = nullptr;
  }
}

std::optional<Recovery::Target> Recovery::TargetIn(std::uint64_t attempt) const {
  const MutexLock lock(mutex_);
  if (phase_ != Phase::kBackward || !contribution_ || IsVoid()) return std::nullopt;
  if (contribution_->target.stamp.attempt() != attempt) return std::nullopt;
  return contribution_->target;
}

std::optional<v1::StepOutcome> Recovery::TakeOutcome() {
  const MutexLock lock(mutex_);
  if (phase_ != Phase::kCommitted || !rollback_.ok()) return std::nullopt;
  Commit(outcome_);
  return outcome_;
}

absl::StatusOr<Recovery::Target> Recovery::PrepareFinish() {
  const MutexLock lock(mutex_);
  if (role_ == Role::kElastic) {
    if (!contribution_) return FailedPrecondition("this trainer holds no slot");
  } else {
    Become(Role::kRank);
    if (!rollback_.ok()) {
      EndSlot(view_->discards());
      write_is_lost_ = false;
      return std::exchange(rollback_, {});
    }
  }
  Target target = Open().target;
  if (phase_ < Phase::kBackward) phase_ = Phase::kBackward;
  RETURN_IF_ERROR(AbortIfVoid());
  return target;
}

absl::Status Recovery::SendFinish() {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(AbortIfVoid());
  ++Open().unanswered_finishes;
  phase_ = Phase::kFinishing;
  return absl::OkStatus();
}

absl::Status Recovery::AbortIfVoid() {
  if (!IsVoid()) return absl::OkStatus();
  const Contribution& open = Open();
  // Whatever changes the weights also voids the attempt, and the coordinator says who did it.
  const std::string detail =
      open.has_gradients ? absl::StrCat(" (", view_->void_reason(), ")") : "";
  absl::Status abort = open.void_reason ? Aborted(*open.void_reason)
                                        : Aborted(last_change_, outdated_, detail,
                                                  "; go on from the job's present step");
  EndSlot(view_->discards());
  return role_ == Role::kElastic ? abort : CountAbort(abort);
}

absl::Status Recovery::CountAbort(const absl::Status& abort) {
  if (++aborts_in_a_row_ < kMaxVoidsInARow) return abort;
  return FailedPrecondition("giving up after ", std::exchange(aborts_in_a_row_, 0),
                            " aborted attempts in a row; in the last, ", abort.message());
}

void Recovery::OnCommit(const v1::StepOutcome& outcome) {
  const MutexLock lock(mutex_);
  Commit(outcome);
}

void Recovery::Commit(const v1::StepOutcome& outcome) {
  if (stands_at_ && contribution_) {
    const v1::Stamp& stamp = contribution_->target.stamp;
    // No step is taken without this rank, so only a restore can have moved the job since.
    if (lag_ == Lag::kMissedSteps) lag_ = Lag::kRestored;
    StandAt({outcome.step(), stamp.job_id(), stamp.attempt()});
  }
  aborts_in_a_row_ = 0;
  EndSlot(0);
}

absl::Status Recovery::OnRefusal(const absl::Status& refusal) {
  const MutexLock lock(mutex_);
  if (!contribution_ || contribution_->target.stamp.attempt() != view_->stamp().attempt()) {
    EndSlot(view_->discards());
  } else if (--contribution_->unanswered_finishes <= 0) {
    phase_ = Phase::kBackward;
  }
  return absl::IsAborted(refusal) ? CountAbort(refusal) : refusal;
}

void Recovery::EndSlot(std::uint64_t discards) {
  phase_ = Phase::kIdle;
  has_begun_forward_ = false;
  outdated_ = nullptr;
  contribution_.reset();
  discards_ = discards;
}

absl::Status Recovery::PrepareLease() {
  const MutexLock lock(mutex_);
  if (HoldsLease()) return FailedPrecondition("the last slot is not finished");
  if (role_ != Role::kElastic && contribution_ && !IsVoid()) {
    return FailedPrecondition("this trainer has gradients of a step that it has not finished");
  }
  EndSlot(0);
  Become(Role::kElastic);
  claims_to_read_ = false;
  displaced_ = absl::OkStatus();
  // The trainer's state follows its slots, so it belongs to no known step when it leaves them.
  if (stands_at_) stands_at_ = StepId{.number = std::numeric_limits<std::uint64_t>::max()};
  return absl::OkStatus();
}

void Recovery::OnLease(const v1::CoordinatorMessage::SlotGrant& grant) {
  const MutexLock lock(mutex_);
  const std::uint32_t scatter_as = grant.has_scatter_as() ? grant.scatter_as() : grant.index();
  contribution_ = Contribution{.target = {grant.stamp(), grant.index(), scatter_as}};
  phase_ = Phase::kForward;
}

void Recovery::OnLeaseEnded() {
  const MutexLock lock(mutex_);
  EndSlot(0);
}

std::optional<v1::TrainerMessage> Recovery::LeaveSlots() {
  const MutexLock lock(mutex_);
  if (role_ != Role::kElastic) return std::nullopt;
  v1::TrainerMessage message = LeaveMessage();
  EndSlot(0);
  Become(Role::kFollower);
  lag_ = Lag::kMissedSteps;
  return message;
}

v1::TrainerMessage Recovery::LeaveMessage() const {
  v1::TrainerMessage message;
  message.mutable_leave_slots()->set_in_mid_step(contribution_ && contribution_->has_gradients);
  return message;
}

bool Recovery::IsBehind() const { return stands_at_ && *stands_at_ != StepOf(*view_); }

// Once the finish is on its way, the coordinator decides, whatever has changed.
bool Recovery::IsVoid() const {
  if (contribution_ && contribution_->void_reason) return true;
  return outdated_ != nullptr && phase_ < Phase::kFinishing;
}

bool Recovery::HoldsLease() const {
  return role_ == Role::kElastic && contribution_ && !IsVoid() && phase_ < Phase::kFinishing;
}

Standing Recovery::standing() const {
  const MutexLock lock(mutex_);
  const bool lags = trains_ && role_ != Role::kElastic && phase_ < Phase::kFinishing && IsBehind();
  return {.role = role_,
          .phase = phase_,
          .lag = lags ? lag_ : Lag::kNone,
          .is_void = IsVoid(),
          .rewrites = rewrites_};
}

JobView Recovery::view() const {
  const MutexLock lock(mutex_);
  return view_;
}

Revisions Recovery::revisions() const {
  const MutexLock lock(mutex_);
  const std::uint64_t writes = earlier_revisions_ + view_->revision();
  const std::uint64_t with_patches = writes + PatchCount(*view_);
  // A follower has no step to tell it of patches.
  return {.weights = role_ == Role::kFollower ? with_patches : writes, .frozen = with_patches};
}

bool Recovery::holds_lease() const {
  const MutexLock lock(mutex_);
  return HoldsLease();
}

bool Recovery::in_mid_step() const {
  const MutexLock lock(mutex_);
  return contribution_ && (role_ != Role::kElastic || contribution_->has_gradients);
}

}  // namespace paramd::client
