// What the coordinator knows of one job. The headers beside it have the operations.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/tiers.h"
#include "server/coordinator/cluster.h"
#include "server/coordinator/tally.h"

namespace paramd::server {

// A request that awaits its reply.
struct Request {
  PeerId peer = 0;
  std::uint64_t id = 0;
};

// A trainer's hold or write, from its request until it lets go.
struct Lease {
  bool ended = false;
  bool writable = false;  // A write, and granted.
  bool may_have_written = true;
  std::optional<v1::TrainerMessage::EndWrite> end_write;  // Set if that is how it ended.
  Request end_request;
};

// A trainer that leases slots, from its first TakeSlot until it leaves them.
struct Elastic {
  struct Slot {
    std::uint64_t attempt = 0;
    std::uint32_t index = 0;
  };

  v1::TrainerMessage::TakeSlot terms;
  std::optional<Request> waiting;
  std::optional<Slot> slot;  // Its attempt may be void by now.
  absl::Status failure;      // Of the step, for its next TakeSlot.
  int losses_outlived = 0;   // How many of the job's `losses` came while it was there.
};

struct Trainer {
  v1::TrainerStatus status;
  std::uint64_t id = 0;
  bool attached = false;
  bool rejoined = false;
  bool may_train = false;
  bool uses_job = false;     // It trains the job knowingly, so the job is no leftover.
  bool read_only = false;    // By its token.
  bool missed_step = false;  // One committed between its attach and its claim.
  std::uint64_t seen_serial = 0;
  bool pauses = false;                         // As its Attach said.
  std::optional<std::uint64_t> begun_attempt;  // As its last Seen said.
  std::shared_ptr<Lease> lease;
  std::optional<Elastic> elastic;

  v1::TrainerMessage::Heartbeat heartbeat;
  Seconds heard_at{};
  Seconds progressed_at{};
  Seconds slot_began_at{};
};

// The open attempt at a step.
struct Attempt {
  struct Slot {
    v1::TrainerMessage::Finish finish;
    std::optional<Request> request;  // A rank's, which waits for the outcome.
    PeerId holder = 0;               // An elastic trainer, which may have left since.
  };

  std::map<std::uint32_t, Slot> finished;  // By index.
  std::uint64_t trainer_state_bytes = 0;   // Of all those.
  std::optional<Time> waiting_since;       // The first finish, or the first lease.
  bool queued = false;                     // For its commit.
  bool sealed = false;                     // Too late to void.

  // Elastic steps: all below `next_slot` have been leased, and `returned` have come back undone.
  std::uint32_t next_slot = 0;
  std::set<std::uint32_t> returned;
  // By index, for the slots whose holder was lost: as in SlotGrant. Numbers past the step's slots
  // are used, each once.
  std::map<std::uint32_t, std::uint32_t> scatter_as;
  std::uint32_t extra_numbers = 0;
};

// A snapshot from its cut on.
struct Save {
  v1::SnapshotInfo info;
  std::uint64_t changes = 0;  // The job's, at the cut.
  std::optional<absl::Status> outcome;
  Seconds cut_at{};
  std::vector<std::function<void()>> waiters;  // For the outcome.
};

// Identifies what a write or restore puts into each half of a job; empty for a half that it leaves
// alone. It lets all ranks make the same calls, of which only the first has any effect.
struct Change {
  std::string model;
  std::string optimizer;

  bool Repeats(const Change& earlier) const {
    return !(model.empty() && optimizer.empty()) && (model.empty() || model == earlier.model) &&
           (optimizer.empty() || optimizer == earlier.optimizer);
  }

  // The two together. A change that does not identify itself may have touched anything.
  Change After(const Change& earlier) const {
    if (model.empty() && optimizer.empty()) return {};
    return {model.empty() ? earlier.model : model,
            optimizer.empty() ? earlier.optimizer : optimizer};
  }
};

class Job {
 public:
  enum class Presence : std::uint8_t {
    kAbsent,   // Only a name that operations queue on.
    kOffline,  // In snapshots alone.
    kLoaded,
  };

  Job(Cluster& cluster, std::string name);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  bool idle() const { return operations.idle() && archive.idle() && checks.idle(); }
  // Refuses a request that would queue behind absurdly many.
  absl::Status CheckRoom() const;

  // Overrides the policy with the fields that are present. Says whether any was new.
  bool Adopt(const v1::JobPolicy& wanted);

  void Reply(const Request& request, v1::CoordinatorMessage message);
  void Reply(const Request& request, const absl::Status& status);
  // A `done` that reports a failure to the request. The operation sends its own success.
  Lane::Done ReplyIfFailed(const Request& request);

  // Forgets a trainer that holds no rank or slot, and ends its lease. Dismiss also tells it why.
  void Remove(PeerId peer);
  void Dismiss(PeerId peer, const absl::Status& reason);
  // The first half of Dismiss, for one whose rank or slot is yet to be taken away. Had it learned
  // of the next attempt first, it could have scattered into it.
  void Fence(PeerId peer, const absl::Status& reason);

  // Whether a change of the weights waits for the trainer's Seen.
  bool AwaitsSeenOf(const Trainer& trainer) const;

  // Notes how long the trainer's slot has taken, for status.
  void TimeSlot(PeerId peer);

  // The epoch is over: every operation and session ends with `reason`.
  void GoOffline(const absl::Status& reason);
  // Forgets all that lasts only while the job is in the shards' memory.
  void Unload();
  // The job no longer exists.
  void Forget();
  // Only a restore can make the job usable again.
  void MarkDamaged(const std::string& cause);

  v1::Command NewCommand() const;

  // Reserves the shards' memory under a new id. On failure none is kept.
  // `state_bytes` is as for Reserve.
  Task Allocate(v1::JobSpec new_spec, std::uint64_t state_bytes = 0);
  Task Deallocate();
  // Makes sure that shard 0's memory limit has room for the coordinator to keep the job's
  // description, and this much of buffers and trainer states.
  absl::Status Reserve(std::uint64_t state_bytes);

  // Sends the view to every attached trainer, or to one.
  void Publish(bool wants_seen = false);
  void SendView(PeerId peer);
  // Moves the shards to the view's stamp, and publishes it.
  void Advance(bool wants_seen = false);
  // Drops the attempt's gradients, and fails the ranks that had finished. Elastic trainers start
  // over, and hear of it only if `cause` is not ABORTED.
  void Void(const absl::Status& cause);

  // Bracket a change of the weights that is no step. Each ends once all trainers know.
  Task BeginChange(std::string reason);
  Task EndChange();

  absl::Status CheckExists() const;
  absl::Status CheckLoaded() const;
  absl::Status CheckUsable() const;  // Loaded and not damaged.

  void Record();
  void Log(Severity severity, const std::string& message);

  Cluster& cluster;
  const std::string name;
  v1::JobPolicy own_policy;  // What its trainers have chosen.
  Policy policy;             // That, over the daemon's.
  Presence presence = Presence::kAbsent;
  std::string offline_reason;
  bool reviving = false;       // From the start of an epoch until it is loaded, or cannot be.
  bool loading = false;        // A load from its head is queued or under way.
  bool unloading = false;      // It is giving its memory to another job.
  bool unloaded = false;       // It is offline only to leave room, and loads when it is used.
  bool being_deleted = false;  // Its folder may be gone already.
  Seconds used_at{};           // When it last had a trainer.
  Seconds frozen_read_at{};    // When its frozen files were last written, or read in full.
  v1::JobSpec spec;
  std::vector<TierBytes> footprints;  // By shard, while loaded.
  v1::JobState state;
  v1::JobView view;

  std::map<PeerId, Trainer> trainers;
  std::map<std::uint32_t, PeerId> claims;     // By rank.
  std::vector<std::shared_ptr<Lease>> holds;  // Those that share the hold under way, if any.
  std::deque<PeerId> slot_queue;              // Elastic trainers that wait, in order.
  std::vector<v1::StalledTrainer> stalled;    // As in JobStatus.
  std::uint32_t world_size = 0;               // The slots of a step.
  Attempt attempt;
  int voids_in_a_row = 0;  // Of elastic attempts.
  int losses = 0;          // Elastic trainers that have failed in a slot since the last step.
  std::string last_loss;   // How the latest of them failed.
  // By rank, for the run that created the job: whether that rank has yet to attach.
  std::vector<bool> awaited_ranks;
  std::uint64_t changes = 0;  // Counts steps, writes and restores.

  v1::SnapshotList snapshots;
  std::set<std::string> current_snapshots;  // Those that equal the present state.
  // Files of the head that hold the frozen tensors as they are now.
  std::optional<std::vector<v1::SnapshotFile>> frozen_files;
  Change last_change;          // By writes and restores since the last step.
  std::shared_ptr<Save> save;  // The latest.
  // Automatic snapshots are timed from here: the latest cut or restore.
  std::uint64_t scheduled_from_step = 0;
  Seconds scheduled_from{};
  std::string snapshot_error;
  std::optional<absl::Status> parked;  // How saving it for the end of the epoch went.
  Tally tally;

  // The lanes come last, since their operations refer to the rest.
  Lane operations;  // On the live state: steps, cuts, writes, restores and holds.
  Lane archive;     // Writing and deleting snapshots. While the first is busy, only it adds any.
  Lane checks;      // Verifying them.

 private:
  Task AwaitSeen();
  std::uint64_t CountedBytes(std::uint64_t state_bytes) const;
  absl::Status CheckFits(std::uint64_t counted_bytes) const;
  void SetReserved(std::uint64_t counted_bytes);

  std::uint64_t spec_bytes_ = 0;
  std::uint64_t reserved_bytes_ = 0;  // The coordinator's part of shard 0's footprint.
};

}  // namespace paramd::server
