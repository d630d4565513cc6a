#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "client/pace.h"
#include "client/router.h"
#include "client/session.h"
#include "core/mutex.h"

namespace paramd::client {

// This trainer's slot in each step: its claim, its gradients on their way, and its finish. The
// contracts are those of Job's calls.
class Slot {
 public:
  Slot(Session& session, Router& router, const JobOptions& options);

  // Does nothing once it has succeeded.
  absl::Status Claim();

  absl::Status Scatter(TensorData gradient, Stream* stream);
  absl::Status Discard();
  absl::Status Abandon();
  absl::StatusOr<v1::StepOutcome> Finish(const SlotReport& report);

  // No step can commit until this trainer finishes.
  bool holds_step() const { return claimed_ && !finishing_; }
  bool in_mid_step() const;
  std::uint64_t scattered_bytes() const { return scattered_bytes_; }

 private:
  // What this slot has put into one attempt.
  struct Contribution {
    v1::Stamp stamp;
    // Another rank has discarded this attempt's forerunner, which this one still works on.
    bool behind = false;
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

  Contribution& Open(const v1::JobView& view) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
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
  std::atomic<bool> finishing_ = false;
  std::atomic<std::uint64_t> scattered_bytes_ = 0;
  int aborts_in_a_row_ = 0;

  mutable Mutex mutex_;
  std::optional<Contribution> open_ ABSL_GUARDED_BY(mutex_);
  std::uint64_t discards_ ABSL_GUARDED_BY(mutex_) = 0;  // Since the last commit.
  Batch batch_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::shared_ptr<const Sent>> sent_ ABSL_GUARDED_BY(mutex_);
  std::size_t sent_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace paramd::client
