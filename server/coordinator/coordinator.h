#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "server/coordinator/job.h"
#include "server/coordinator/reinstating.h"

namespace paramd::server {

// What the catalog knew when the daemon started.
struct CatalogContents {
  std::uint64_t epoch = 0;
  v1::ClusterSize size;  // Empty unless the cluster was resized.
  std::vector<v1::CatalogEntry> jobs;
};

// The cluster's state machine. It does no I/O, reads no clock and starts no thread: events and the
// time come in, and Effects go out, so the same seed and events always give the same run.
//
// Not thread-safe. After each event, or several, the caller calls Run.
class Coordinator {
 public:
  // A callback is called exactly once. Like an effect, it must not call back into the coordinator.
  template <typename Result>
  using Callback = std::function<void(absl::StatusOr<Result>)>;

  Coordinator(Effects& effects, const Settings& settings, const CatalogContents& contents,
              std::uint64_t seed);

  void SetTime(Time now) { cluster_.SetTime(now); }
  // OnTick enforces the deadlines. Call it every kTick, whether or not anything else happens.
  static constexpr std::chrono::milliseconds kTick{200};
  void OnTick();
  // Takes every operation as far as the events so far allow.
  void Run();

  // Whether the daemon that holds the index of `hello` must be cut off in favour of the new one.
  // That is so if it is the same process, or if it has been silent for some seconds and standbys
  // can stand in for it. The caller then reports it gone, before it calls OnShardHello.
  bool Displaces(const v1::ShardMessage::Hello& hello);
  // A refused shard sends nothing more. For an accepted one, OnShardGone is the last event.
  absl::Status OnShardHello(const v1::ShardMessage::Hello& hello);
  void OnShardMessage(std::uint32_t shard, const v1::ShardMessage& message);
  void OnShardGone(std::uint32_t shard);

  void OnTrainerMessage(PeerId peer, const v1::TrainerMessage& message);
  void OnTrainerGone(PeerId peer);

  void OnDiskDone(std::uint64_t id) { cluster_.OnDiskDone(id); }
  // Another coordinator owns the snapshot directory now.
  void OnDisplaced() { cluster_.displaced = true; }

  // See ClusterStatus.restored.
  bool restored() const;

  // The one-shot calls of coordinator.proto.
  v1::ClusterStatus GetStatus() const;
  absl::StatusOr<v1::SnapshotList> ListSnapshots(const std::string& job) const;
  void Resize(const v1::ResizeRequest& request, const Callback<v1::Done>& done);
  void DeleteJob(const v1::JobRequest& request, const Callback<v1::Done>& done);
  void ForkJob(const v1::ForkRequest& request, const Callback<v1::SnapshotInfo>& done);
  void CreateSnapshot(const v1::CreateSnapshotRequest& request,
                      const Callback<v1::SnapshotInfo>& done);
  void VerifySnapshot(const v1::SnapshotRequest& request, const Callback<v1::SnapshotInfo>& done);
  void RestoreSnapshot(const v1::SnapshotRequest& request, const Callback<v1::SnapshotInfo>& done);
  void DeleteSnapshot(const v1::SnapshotRequest& request, const Callback<v1::Done>& done);

 private:
  enum class Phase : std::uint8_t {
    kWaiting,   // Some shards have not joined.
    kStarting,  // A cluster epoch is beginning.
    kServing,
    kStopping,  // The jobs are being saved, for a resize or because a shard wants to leave.
  };

  struct Resizing {
    std::uint32_t shards = 0;
    Callback<v1::Done> done;
  };

  void RunWokenJobs();
  void WakeAll();

  void RunMembership();
  void FinishStarting();
  void FinishStopping(bool someone_leaves);
  void PostponeStopping(const absl::Status& cause);
  Task StartEpoch();
  Task FenceMembers(std::vector<Held>& held);
  void EmptySpares();
  bool HasSuspendedJobs() const;
  bool SomeMemberHoldsCopies() const;
  void DropSavedJobs();
  void StepDown();
  void FindJobs(const std::vector<snapshot::StoredJob>& stored);
  // With `suspend`, jobs stay in the shards' memory if they can.
  void EndEpoch(const std::string& reason, bool suspend = false);
  void DismissLeavers(const absl::Status& saved);

  absl::Status CheckResize(std::uint32_t shards) const;
  void GiveUpSilentShards();
  void SetSize(std::uint32_t shards);
  void AnswerResizeIfLoaded();
  void AnswerResize(const absl::Status& status);

  absl::Status CheckRoomFor(const std::string& job) const;
  absl::Status OpenSession(PeerId peer, const v1::TrainerMessage& message);
  Job* JobOf(PeerId peer);
  Job& JobNamed(const std::string& name);
  absl::StatusOr<Job*> JobForCall(const std::string& name);

  // Adds `start(job, result)` to one of the job's queues, and calls `done` with `result` at its
  // end.
  template <typename Result, typename Start>
  void Call(const std::string& job, OperationQueue Job::* queue, const char* phase,
            Callback<Result> done, Start start);

  Cluster cluster_;
  bool knows_size_;  // Without its catalog, the coordinator cannot know of an earlier resize.
  Phase phase_ = Phase::kWaiting;
  std::map<PeerId, std::string> sessions_;  // The name of each session's job.
  std::map<std::string, Job> jobs_;
  std::size_t reviving_jobs_ = 0;
  // After a failed stop, the cluster serves for `stop_pause_`, and tries again at `stop_again_at_`.
  Seconds stop_pause_{};
  Seconds stop_again_at_{};
  std::optional<Task> starting_;
  std::optional<Resizing> resizing_;
};

}  // namespace paramd::server
