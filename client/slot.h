#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <optional>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "client/advice.h"
#include "client/local_sums.h"
#include "client/pace.h"
#include "client/recovery.h"
#include "client/router.h"
#include "client/session.h"
#include "client/step_clock.h"
#include "core/mutex.h"

namespace paramd::client {

// Sends this trainer's part of each step over one connection: its claim or lease, its gradients,
// its drafts, its meetings and its finish. Recovery decides what is sent. The contracts are those
// of Job's calls.
class Slot {
 public:
  Slot(const v1::JobSpec& spec, Session& session, Router& router, Recovery& recovery,
       StepClock& clock, const JobOptions& options, std::size_t cache_bytes,
       bool state_is_offloaded);
  Slot(const Slot&) = delete;
  Slot& operator=(const Slot&) = delete;
  // Ends the session.
  ~Slot();

  // Keeps calls that are still under way on this connection from changing `recovery`.
  void Retire();

  // Claims the rank, unless this trainer is elastic or others hold the step. It then only reads.
  absl::Status PrepareToFetch();

  absl::Status Scatter(TensorData gradient, Stream* stream);
  absl::Status Discard();
  absl::Status Abandon();
  absl::StatusOr<v1::StepOutcome> Finish(const SlotReport& report);

  // slot_meetings.cc has these.
  absl::StatusOr<v1::CoordinatorMessage::Met> CloseSums(const SumsQuery& query);
  absl::Status Read(const std::vector<TensorData>& into);
  absl::Status Reopen(const std::vector<v1::GradientEdit>& edits);
  absl::Status Patch(const TensorData& weight);
  absl::Status SendUpdate(const TensorData& draft);
  absl::Status CommitPatches(bool lends);
  absl::Status Grow(const v1::JobSpec& spec);

  absl::StatusOr<std::optional<SlotTicket>> Lease(const v1::TrainerMessage::TakeSlot& terms);
  absl::Status FinishLease(const SlotReport& report);
  void Leave();

  // Returns the footing of a read that is about to be made on `stream`.
  Footing BeginRead(Stream* stream);
  // Waits for the streams of the reads that were made in a pass.
  absl::Status AwaitReads();

  std::uint64_t scattered_bytes() const { return scattered_bytes_; }
  std::optional<Timing> timing() const;

 private:
  // Gradients that wait to be sent together.
  struct Batch {
    std::vector<TensorData> gradients;
    std::size_t bytes = 0;
    Stream* stream = nullptr;
    Event ready;
  };

  static constexpr std::chrono::milliseconds kUsualGrace{2000};
  static constexpr std::chrono::milliseconds kLongGrace{20'000};

  struct Sent {
    Pending done;
    std::size_t bytes = 0;
    Event ready;
  };

  using Meet = v1::TrainerMessage::Meet;
  using Summons = v1::CoordinatorMessage::Summons;

  // Does nothing once it has succeeded.
  absl::Status Claim();
  // Returns whether the gradient filled the batch, which was then sent.
  bool Enqueue(const Recovery::Target& target, TensorData gradient, Stream* stream)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Flush(const Recovery::Target& target) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Waits until no more than `bytes` are unacknowledged, or only the latest batch is.
  absl::Status Drain(std::size_t bytes);
  absl::Status AwaitAcknowledgement(const transport::Completion& part, const Event& ready);
  // Makes a call whose reply waits for the other trainers.
  absl::StatusOr<v1::CoordinatorMessage> AwaitOthers(v1::TrainerMessage request);
  std::string AdviceFor(const v1::StepTime& time) const;
  absl::StatusOr<v1::StepOutcome> FinishRank(const SlotReport& report);
  // Sends the remaining gradients, and returns the finish once the shards have them all.
  absl::StatusOr<v1::TrainerMessage> SendRest(const SlotReport& report);
  // Drops what is left of the slot's gradients, if the slot is over.
  void TidyUp();
  // Sends the remaining gradients, and lists all that the slot has sent.
  absl::Status Describe(const Recovery::Target& target, v1::TrainerMessage::Finish& finish)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  bool is_closed() const;
  // Waits for the meeting, once the shards have all that the slot has sent.
  absl::StatusOr<v1::CoordinatorMessage::Met> Attend(const Recovery::Target& target, Meet meet);
  // Turns a failure of Attend or Read into the caller's.
  absl::Status Conclude(const absl::Status& failure);
  // Returns the stamp under which to send a draft, or nothing if it is to be dropped.
  absl::StatusOr<std::optional<v1::Stamp>> AdmitDraft();
  absl::Status SendDraft(const v1::Stamp& stamp, const TensorData& draft);
  // Waits while the deputy attends a WRITE, which changes the weights.
  absl::Status AwaitDeputy();

  // The deputy's thread. It answers each Summons for a rank that has stopped using the job.
  void Deputise();
  // Returns false if the rank may yet come by itself.
  bool TryToAnswer(const Summons& summons, std::uint64_t transfers,
                   std::chrono::steady_clock::duration idle);

  const v1::JobSpec& spec_;
  Session& session_;
  Router& router_;
  Recovery& recovery_;
  StepClock& clock_;
  const Circumstances circumstances_;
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
  std::uint64_t gradients_ ABSL_GUARDED_BY(mutex_) = 0;  // How many the slot has been given.
  std::vector<v1::Draft> drafts_ ABSL_GUARDED_BY(mutex_);
  bool is_drafting_ ABSL_GUARDED_BY(mutex_) = false;  // The slot has begun to send drafts.
  bool is_attending_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_closed_ ABSL_GUARDED_BY(mutex_) = false;  // Other ranks may be reading the sums.
  // How long the rank must be idle before the deputy answers a READ. It follows from whether the
  // last answer was right.
  std::chrono::milliseconds grace_ ABSL_GUARDED_BY(mutex_) = kUsualGrace;
  bool was_answered_for_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<transport::Completion> absence_ ABSL_GUARDED_BY(mutex_);  // See AwaitDeputy.
  std::thread deputy_;
};

}  // namespace paramd::client
