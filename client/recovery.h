#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/standing.h"
#include "core/mutex.h"
#include "paramd/v1/session.pb.h"

namespace paramd::client {

using JobView = std::shared_ptr<const v1::JobView>;

// Decides whether a trainer's step committed, and what the trainer must compute again.
//
//   kIdle ──BeginForward──► kForward ──AdmitGradient──► kBackward ──SendFinish──► kFinishing
//     ▲                                                                            │     │
//     ├────────────────────────────── OnCommit, OnRefusal ─────────────────────────┘  OnRejoin
//     └────────────────────────────── TakeOutcome ─────────────── kCommitted ◄───────────┘
//
// A fault never interrupts a pass: AdmitGradient only drops the gradients. The finish then reports
// ABORTED and returns to kIdle, in PrepareFinish if the slot is known to be void, or in OnRefusal.
//
// It outlives connections and does no I/O, so the client and the simulator drive the same code.
// The methods named On... report what has happened. The others are what the trainer is about to
// do, and may refuse it. Thread-safe.
class Recovery {
 public:
  // Where a slot's gradients go.
  struct Target {
    v1::Stamp stamp;
    std::uint32_t slot = 0;
    std::uint32_t scatter_as = 0;  // The slot number that scatters carry; see SlotGrant.
  };

  Recovery(const std::string& job, bool trains, std::uint32_t rank);

  // News of the job.

  // Takes each view of the present session, in order.
  void OnView(JobView view);
  // Takes the first view of a session that replaces one which `cause` ended. Returns ABORTED if
  // the job has lost steps or a write meanwhile.
  absl::Status OnRejoin(JobView view, const absl::Status& cause);
  // This trainer has itself written to the job or restored it, and so starts its pass afresh.
  void OnOwnChange();
  // The trainer's own state now belongs to that step. Until the first call, it has no lag.
  void OnCaughtUp(std::uint64_t step, const v1::CommitId& commit);

  // Returns ABORTED, once, after a rollback.
  absl::Status TakeRollback();
  // Does the same, but returns OK if repeating the steps makes up for the rollback.
  absl::Status TakeLostWrite();

  // Claiming a rank.

  // Fails if another trainer has taken over this one's rank.
  absl::Status CheckMayClaim() const;
  // `was_late` means that a first claim was refused, because a step was taken without the rank.
  void OnClaimed(bool was_late);
  // Elastic trainers run the job, so this one reads without a claim from now on.
  void OnRankUnavailable();
  bool claims_to_read() const;

  // Computing a slot.

  void BeginForward();
  // Returns nothing if the gradient is to be dropped.
  absl::StatusOr<std::optional<Target>> AdmitGradient();
  // Returns the request that drops all ranks' gradients, or nothing if this rank has none.
  absl::StatusOr<std::optional<v1::TrainerMessage>> PrepareDiscard() const;
  void OnDiscarded();
  // Returns the request that gives up this slot alone, or nothing if the coordinator need not
  // know.
  absl::StatusOr<std::optional<v1::TrainerMessage>> PrepareAbandon() const;
  void OnAbandoned();

  // Meeting the other ranks. Most meetings begin as a finish does, with PrepareFinish.

  // The coordinator or a shard has refused a request in mid-step. The slot stays open if its
  // attempt does. Returns the error for the caller.
  absl::Status OnMeetingRefused(const absl::Status& refusal);
  // The slot's patches have committed by themselves, and it has no gradients.
  void OnPatchesCommitted();
  // The job has grown, so this trainer has rejoined it. That outdates no pass.
  void OnGrown(const Standing& before);
  // Returns where the slot's gradients have gone, if they are of that attempt and still count.
  std::optional<Target> TargetIn(std::uint64_t attempt) const;
  // The slot's item count so far.
  std::uint64_t items() const { return items_; }
  void set_items(std::uint64_t items) { items_ = items; }

  // Finishing a slot.

  // Returns the outcome of a step that committed just as the connection was lost.
  std::optional<v1::StepOutcome> TakeOutcome();
  // Returns ABORTED if the slot is void. A finish that went unanswered may be prepared again.
  absl::StatusOr<Target> PrepareFinish();
  // Comes once the shards have acknowledged all gradients. It fails as PrepareFinish does.
  absl::Status SendFinish();
  void OnCommit(const v1::StepOutcome& outcome);
  // The coordinator answered a rank's finish with an error. The slot stays open if its attempt
  // does. Returns the error for the caller.
  absl::Status OnRefusal(const absl::Status& refusal);

  // Elastic slots.

  absl::Status PrepareLease();
  void OnLease(const v1::CoordinatorMessage::SlotGrant& grant);
  // The coordinator has taken the slot, or refused it as void. Either way it is over.
  void OnLeaseEnded();
  // Returns the message that hands back the lease, or nothing if this trainer is not elastic.
  std::optional<v1::TrainerMessage> LeaveSlots();

  Standing standing() const;
  JobView view() const;
  Revisions revisions() const;
  // True while no step can commit without this trainer's leased slot.
  bool holds_lease() const;
  // True if the slot has gradients and no outcome yet.
  bool in_mid_step() const;

 private:
  // Tells one step from another of the same number, which a restore may have brought.
  struct StepId {
    std::uint64_t number = 0;
    std::uint64_t job_id = 0;
    std::uint64_t attempt = 0;
    bool operator==(const StepId&) const = default;
  };

  // What this slot has put into one attempt.
  struct Contribution {
    Target target;
    bool has_gradients = false;  // The shards have some of them.
    int unanswered_finishes = 0;
    // Set if the attempt is known to be over, because the connection was lost for instance.
    std::optional<std::string> void_reason;
  };

  static StepId StepOf(const v1::JobView& view);

  void NoteChange(std::string description, Lag lag) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Become(Role role) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns true if the new view shows that the unanswered finish committed.
  bool SettleContribution(const absl::Status& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StandAt(const StepId& step) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Commit(const v1::StepOutcome& outcome) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Contribution& Open() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status AbortIfVoid() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CountAbort(const absl::Status& abort) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndSlot(std::uint64_t discards) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  v1::TrainerMessage LeaveMessage() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsBehind() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsVoid() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool HoldsLease() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string job_;  // As messages name it.
  const bool trains_;
  const std::uint32_t rank_;
  std::atomic<std::uint64_t> items_ = 1;

  mutable Mutex mutex_;
  JobView view_ ABSL_GUARDED_BY(mutex_) = std::make_shared<v1::JobView>();
  std::uint64_t earlier_revisions_ ABSL_GUARDED_BY(mutex_) = 0;  // Those that no view counts.
  std::uint64_t rewrites_ ABSL_GUARDED_BY(mutex_) = 0;
  std::string last_change_ ABSL_GUARDED_BY(mutex_);

  Role role_ ABSL_GUARDED_BY(mutex_);
  bool claims_to_read_ ABSL_GUARDED_BY(mutex_);
  absl::Status displaced_ ABSL_GUARDED_BY(mutex_);

  Phase phase_ ABSL_GUARDED_BY(mutex_) = Phase::kIdle;
  bool has_begun_forward_ ABSL_GUARDED_BY(mutex_) = false;
  // Null unless `last_change_` has outdated the forward pass. It then says when the change came.
  const char* outdated_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::optional<Contribution> contribution_ ABSL_GUARDED_BY(mutex_);
  v1::StepOutcome outcome_ ABSL_GUARDED_BY(mutex_);     // Valid in kCommitted.
  std::uint64_t discards_ ABSL_GUARDED_BY(mutex_) = 0;  // Counted since the last commit.
  int aborts_in_a_row_ ABSL_GUARDED_BY(mutex_) = 0;

  std::optional<StepId> stands_at_ ABSL_GUARDED_BY(mutex_);
  Lag lag_ ABSL_GUARDED_BY(mutex_) = Lag::kMissedSteps;  // It counts only while IsBehind.
  absl::Status rollback_ ABSL_GUARDED_BY(mutex_);        // Until it is reported.
  bool write_is_lost_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace paramd::client
