#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "client/local_sums.h"
#include "client/pace.h"
#include "client/recovery.h"
#include "client/router.h"
#include "client/session.h"
#include "core/mutex.h"

namespace paramd::client {

// Sends this trainer's part of each step over one connection: its claim or lease, its gradients and
// its finish. Recovery decides what is sent. The contracts are those of Job's calls.
class Slot {
 public:
  Slot(const v1::JobSpec& spec, Session& session, Router& router, Recovery& recovery,
       const JobOptions& options, std::size_t cache_bytes);

  // Keeps calls that are still under way on this connection from changing `recovery`.
  void Retire();

  // Claims the rank, unless this trainer is elastic or others hold the step. It then only reads.
  absl::Status PrepareToFetch();

  absl::Status Scatter(TensorData gradient, Stream* stream);
  absl::Status Discard();
  absl::Status Abandon();
  absl::StatusOr<v1::StepOutcome> Finish(const SlotReport& report);

  absl::StatusOr<std::optional<SlotTicket>> Lease(const v1::TrainerMessage::TakeSlot& terms);
  absl::Status FinishLease(const SlotReport& report);
  void Leave();

  // Returns the footing of a read that is about to be made on `stream`.
  Footing BeginRead(Stream* stream);
  // Waits for the streams of the reads that were made in a pass.
  absl::Status AwaitReads();

  std::uint64_t scattered_bytes() const { return scattered_bytes_; }

 private:
  // Gradients that wait to be sent together.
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
  // Returns whether the gradient filled the batch, which was then sent.
  bool Enqueue(const Recovery::Target& target, TensorData gradient, Stream* stream)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Flush(const Recovery::Target& target) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Waits until no more than `bytes` are unacknowledged, or only the latest batch is.
  absl::Status Drain(std::size_t bytes);
  absl::StatusOr<v1::StepOutcome> FinishRank(const SlotReport& report);
  // Sends the remaining gradients, and returns the finish once the shards have them all.
  absl::StatusOr<v1::TrainerMessage> SendRest(const SlotReport& report);
  // Drops what is left of the slot's gradients, if the slot is over.
  void TidyUp();

  Session& session_;
  Router& router_;
  Recovery& recovery_;
  const std::uint32_t rank_;
  const std::uint32_t world_size_;
  const Pace pace_;
  const bool is_on_gpu_;
  std::atomic<bool> claimed_ = false;
  std::atomic<std::uint64_t> scattered_bytes_ = 0;

  mutable Mutex mutex_;
  bool retired_ ABSL_GUARDED_BY(mutex_) = false;
  // The finish reports these two, so that the shards can check that nothing is missing.
  std::vector<std::uint64_t> chunk_counts_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<TensorId> tensors_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<Stream*> reading_streams_ ABSL_GUARDED_BY(mutex_);
  LocalSums sums_ ABSL_GUARDED_BY(mutex_);
  Batch batch_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::shared_ptr<const Sent>> sent_ ABSL_GUARDED_BY(mutex_);
  std::size_t sent_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace paramd::client
