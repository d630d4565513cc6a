#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "core/mutex.h"
#include "paramd/v1/control.pb.h"
#include "server/shard/backlog.h"
#include "server/shard/capture.h"
#include "server/shard/copy_log.h"
#include "server/shard/drafts.h"
#include "server/shard/job_memory.h"
#include "server/shard/ledger.h"
#include "server/shard/puller.h"
#include "server/shard/sums.h"
#include "transport/backend.h"

namespace paramd::server {

// One copy of one shard of a job: its fence, its gradient sums, its drafts and its update.
//
// Its progress is noted in its log before a command is answered, and before anything changes that
// the last note vouches for. So a successor can go on from wherever the daemon was killed.
//
// All work on the job's memory goes through one stream, and is queued or put in the backlog under
// the lock that guards the fence. So a request that passed the fence runs before whatever moves the
// fence next, or never.
// Trainers' requests come from any thread, and the coordinator's commands from one at a time.
class JobShard final : public transport::JobBackend {
 public:
  // `progress` is that of a new copy, or what a predecessor noted.
  JobShard(std::shared_ptr<Device> device, JobMemory memory, std::unique_ptr<Annex> annex,
           CopyLog log, v1::CopyProgress progress, OpenSource open_source);

  absl::StatusOr<transport::Readable> Gather(const v1::FrameHeader& request) override;
  absl::StatusOr<Event> Scatter(const v1::FrameHeader& request, const Buffer& payload) override;
  absl::StatusOr<Event> Write(const v1::FrameHeader& request, View payload) override;
  void AwaitChange(const v1::FrameHeader& request, std::chrono::milliseconds longest) override;
  const Arena& weights() const override { return memory_.weights(); }
  // Fails if the copy is suspended, or the stamp is of another epoch.
  absl::Status CheckServes(const v1::Stamp& stamp);

  // These run the commands of control.proto. Apply returns once the whole update has run, but a
  // gather waits only for the update of its own pieces.
  void Advance(const v1::Stamp& stamp, bool writable);
  absl::Status Settle(const v1::Command::Settle& settle);
  absl::Status Measure(const v1::NormQuery& query, v1::ShardMessage::Answer& answer);
  absl::Status Seal(const v1::Command::Seal& seal, v1::ShardMessage::Answer& answer);
  absl::Status Apply(const v1::Stamp& next, const v1::Command::Apply& apply);
  absl::Status Fill(const v1::Command::Fill& fill);
  void Record(const v1::Command::Record& record);

  // Refuses trainers' requests until Reinstate, including waiting ones, and abandons any save.
  void Suspend();
  absl::Status Reinstate(const v1::Stamp& stamp);

  // Only the thread that runs the commands may call these two.
  const v1::ShardMessage::Holding& holding() const { return progress_.holding(); }
  const CopyLog& log() const { return log_; }

  // Keeps updates from changing what `capture` has yet to read, for as long as it lives. `id` is
  // the Save command's. Only one save runs at a time, so that a hung disk cannot pile up writers.
  absl::Status BeginSave(std::uint64_t id, const std::shared_ptr<Capture>& capture);
  // Any thread may call it, even before BeginSave.
  void AbandonSave(std::uint64_t id);
  // True if nothing has written or updated the moments since they were allocated.
  bool moments_are_zero() const { return moments_are_zero_; }

  // Waits for all queued work, after which a snapshot may use memory() directly.
  absl::Status Quiesce();
  const JobMemory& memory() const { return memory_; }
  const std::shared_ptr<Device>& device() const { return device_; }
  std::vector<Drafts::Array> States();
  // Gives each piece a state of the size that is listed for its tensor, for the caller to fill.
  absl::StatusOr<std::vector<Drafts::Array>> ResizeStates(absl::Span<const std::uint64_t> sizes);
  // Call it after a load. It clears the `unsaved` moments, widens the weights of the `thawed`
  // pieces into their masters, and rounds the 16-bit weights from the masters.
  absl::Status FinishLoad(bool with_moments, std::span<const View> unsaved,
                          std::span<const std::size_t> thawed);

 private:
  struct PieceVersion {
    std::uint64_t changed_at = 0;  // The version of the last update that changed the piece.
    Event updated;
  };

  struct SealedPiece {
    std::size_t piece;
    int position;  // The tensor's index in Seal.tensors.
  };

  absl::Status CheckJob(const v1::Stamp& stamp) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void MoveFence(const v1::Stamp& stamp, bool writable) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsSuspended();
  void Note();
  void NoteStamp(const v1::Stamp& stamp);
  absl::StatusOr<Event> WriteToAnnex(const v1::FrameHeader& request, View payload);
  absl::Status CheckMayWrite(const v1::FrameHeader& request) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Takes no more gradients, drops the sums that the edits drop, and waits until the others are
  // whole. Returns their pieces.
  absl::StatusOr<std::vector<std::size_t>> CloseSums(const v1::Command::Seal& seal);
  absl::Status ResolveDrafts(const DraftList& listed);
  absl::Status PullDrafts(const v1::Command::Seal& seal);
  absl::Status PutDraftsInPlace(std::uint64_t version);
  std::vector<SealedPiece> PiecesOf(const google::protobuf::RepeatedField<TensorId>& tensors) const;
  absl::Status CastMasters(std::size_t begin, std::size_t end);
  std::shared_ptr<Capture> CurrentCapture();

  const std::shared_ptr<Device> device_;
  const JobMemory memory_;
  // It is declared after `memory_`, so that its work ends before that is freed.
  const std::unique_ptr<Stream> stream_;

  const bool is_standby_;

  // Only the thread that runs the commands uses these five.
  CopyLog log_;
  v1::CopyProgress progress_;
  Puller puller_;
  Sums sums_{*device_, *stream_, memory_};
  std::size_t filled_pieces_ = 0;

  std::atomic<bool> moments_are_zero_;

  Mutex mutex_;
  CondVar fence_moved_;
  v1::Stamp stamp_ ABSL_GUARDED_BY(mutex_);
  bool writable_ ABSL_GUARDED_BY(mutex_) = false;
  bool suspended_ ABSL_GUARDED_BY(mutex_) = false;
  std::uint64_t written_at_ ABSL_GUARDED_BY(mutex_) = 0;  // The version of the latest write.
  Ledger ledger_ ABSL_GUARDED_BY(mutex_);
  Backlog backlog_ ABSL_GUARDED_BY(mutex_){*stream_};
  // Present while the sums are closed, with the pieces that have one.
  std::optional<std::vector<SealedPiece>> closed_ ABSL_GUARDED_BY(mutex_);
  Drafts drafts_ ABSL_GUARDED_BY(mutex_);
  bool takes_drafts_ ABSL_GUARDED_BY(mutex_) = true;
  std::vector<PieceVersion> versions_ ABSL_GUARDED_BY(mutex_);
  Event settled_ ABSL_GUARDED_BY(mutex_);
  std::weak_ptr<Capture> capture_ ABSL_GUARDED_BY(mutex_);
  std::uint64_t abandoned_save_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace paramd::server
