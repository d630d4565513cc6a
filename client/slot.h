#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "client/local_sums.h"
#include "client/pace.h"
#include "client/router.h"
#include "client/session.h"
#include "core/mutex.h"

namespace paramd::client {

// This trainer's slot in each step: its claim or lease, its gradients on their way, and its finish.
// The contracts are those of Job's calls.
class Slot {
 public:
  Slot(const v1::JobSpec& spec, Session& session, Router& router, const JobOptions& options);

  // Takes over from the slot of a connection that `cause` has ended. What that one had scattered
  // is lost, unless its step committed.
  void Succeed(Slot& earlier, const absl::Status& cause);
  // Drops all gradients until the next finish, which fails with `reason`.
  void Spoil(const std::string& reason);

  // Claims the rank, unless this trainer is elastic or others hold the step. It then only reads.
  absl::Status PrepareToFetch();

  absl::Status Scatter(TensorData gradient, Stream* stream);
  absl::Status Discard();
  absl::Status Abandon();
  absl::StatusOr<v1::StepOutcome> Finish(const SlotReport& report);

  absl::StatusOr<std::optional<SlotTicket>> Lease(const v1::TrainerMessage::TakeSlot& terms);
  absl::Status FinishLease(const SlotReport& report);
  void Leave();

  // No step can commit until this trainer finishes.
  bool holds_step() const { return leased_ || (claimed_ && !finishing_); }
  bool in_mid_step() const;
  std::uint64_t scattered_bytes() const { return scattered_bytes_; }

 private:
  // What this slot has put into one attempt.
  struct Contribution {
    v1::Stamp stamp;
    std::uint32_t index = 0;
    std::optional<std::uint32_t> scatter_as;  // As in SlotGrant.
    // Set if it is for no open attempt: another rank has discarded the one that it works on, or
    // the connection was lost.
    std::optional<std::string> void_reason;
    std::vector<std::uint64_t> chunk_counts;
    absl::flat_hash_set<TensorId> tensors;
  };

  struct Batch {
    std::vector<TensorData> gradients;
    std::size_t bytes = 0;
    Stream* stream = nullptr;
    Event ready;
  };

  struct Sent {
    Pending done;
    std::size_t bytes = 0;
  };

  // Does nothing once it has succeeded.
  absl::Status Claim();
  void SendLeave();
  // The outcome of a step that committed just as the connection was lost.
  std::optional<v1::StepOutcome> TakeOwedOutcome();
  Contribution& Open(const v1::JobView& view) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Says whether that filled the batch, and sent it.
  bool Enqueue(Contribution& open, TensorData gradient, Stream* stream)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Flush(Contribution& open) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Waits until no more than `bytes` are unacknowledged, or only the latest batch is.
  absl::Status Drain(std::size_t bytes);
  absl::StatusOr<v1::StepOutcome> FinishAttempt(const SlotReport& report);
  absl::StatusOr<v1::TrainerMessage> PrepareFinish(const SlotReport& report);
  void Reset(std::uint64_t discards);

  Session& session_;
  Router& router_;
  const std::uint32_t rank_;
  const std::uint32_t world_size_;
  const Pace pace_;
  std::atomic<bool> claimed_ = false;
  std::atomic<bool> claims_to_fetch_ = true;
  std::atomic<bool> elastic_ = false;  // From a Lease until Leave.
  std::atomic<bool> leased_ = false;
  std::atomic<bool> finishing_ = false;
  std::atomic<std::uint64_t> scattered_bytes_ = 0;
  std::atomic<int> aborts_in_a_row_ = 0;

  mutable Mutex mutex_;
  absl::Status displaced_ ABSL_GUARDED_BY(mutex_);  // Another trainer took the rank.
  std::optional<v1::StepOutcome> owed_ ABSL_GUARDED_BY(mutex_);
  bool succeeded_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<Contribution> open_ ABSL_GUARDED_BY(mutex_);
  std::uint64_t discards_ ABSL_GUARDED_BY(mutex_) = 0;  // Since the last commit.
  LocalSums sums_ ABSL_GUARDED_BY(mutex_);
  Batch batch_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::shared_ptr<const Sent>> sent_ ABSL_GUARDED_BY(mutex_);
  std::size_t sent_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace paramd::client
