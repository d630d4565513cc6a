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
#include "server/coordinator/copies.h"
#include "server/coordinator/tally.h"

namespace paramd::server {

// A request that awaits its reply.
struct Request {
  PeerId peer = 0;
  std::uint64_t id = 0;
};

// A trainer's hold or write, from its request until the trainer releases it.
struct HoldOrWrite {
  bool ended = false;
  bool writable = false;  // This is a write, and it has been granted.
  bool may_have_written = true;
  std::optional<v1::TrainerMessage::EndWrite> end_write;  // Set if an EndWrite ended it.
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
  std::optional<Slot> slot;  // The leased slot. Its attempt may be void by now.
  absl::Status failure;      // Why the step failed. The trainer's next TakeSlot reports it.
  // How many of the job's `losses` happened while this trainer was present.
  int losses_outlived = 0;
};

struct Trainer {
  v1::TrainerStatus status;
  std::uint64_t id = 0;
  bool attached = false;
  bool rejoined = false;
  bool may_train = false;
  // It created or knowingly joined the job to train it, so the job is no leftover.
  bool uses_job = false;
  bool read_only = false;    // Its token is read-only.
  bool missed_step = false;  // A step committed between its Attach and its Claim.
  std::uint64_t seen_serial = 0;
  bool pauses = false;                         // See Attach.pauses.
  std::optional<std::uint64_t> begun_attempt;  // From its latest Seen.
  std::shared_ptr<HoldOrWrite> access;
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
    std::optional<Request> request;  // A rank's Finish, which waits for the step's outcome.
    PeerId holder = 0;  // The elastic trainer that finished the slot. It may have left since.
  };

  // A rank that has come to a meeting; see meetings.h.
  struct Arrival {
    v1::TrainerMessage::Meet meet;
    Request request;
  };

  // Whether the rank has finished, or waits in a meeting.
  bool IsPresent(std::uint32_t rank) const {
    return finished.contains(rank) || arrivals.contains(rank);
  }

  std::map<std::uint32_t, Arrival> arrivals;  // By rank.
  std::uint64_t summons = 0;                  // The number of the Summons that is out, if one is.
  bool is_meeting = false;                    // A meeting is queued or under way.
  bool had_answer = false;                    // A client has answered a Summons for its rank.
  bool is_lent = false;                       // See Meet.lends.
  // While the sums are closed: the items, and the tensors that have a gradient.
  std::optional<v1::CoordinatorMessage::Met> closed;
  // Why the attempt is to be void, once the drafts that are being committed are.
  absl::Status owed_void;

  std::map<std::uint32_t, Slot> finished;  // By slot index.
  std::uint64_t trainer_state_bytes = 0;   // The total over the finished slots.
  std::optional<Time> waiting_since;       // When it began to wait for a slot.
  bool queued = false;                     // Its commit is queued.
  bool sealed = false;                     // It is being committed, and cannot become void.

  // In an elastic step, every slot below `next_slot` has been leased. The slots in `returned` came
  // back unfinished, and are leased again first.
  std::uint32_t next_slot = 0;
  std::set<std::uint32_t> returned;
  // Maps each slot whose holder was lost to the number that its scatters now carry; see SlotGrant.
  // These numbers start at the step's slot count, and each is used once.
  std::map<std::uint32_t, std::uint32_t> scatter_as;
  std::uint32_t extra_numbers = 0;
  std::string seed;  // The seed of the elastic trainers that began the step.
};

// A snapshot that has been cut. `outcome` is set once it is durable or has failed.
struct Save {
  v1::SnapshotInfo info;
  std::uint64_t changes = 0;  // The value of Job::changes at the cut.
  std::optional<absl::Status> outcome;
  Seconds cut_at{};
  bool is_usual = false;  // It writes the masters and moments, and no frozen tensor.
  std::vector<std::function<void()>> waiters;  // Called when `outcome` is set.
};

// Identifies what a write or restore puts into the model and into the optimizer's state. A field is
// empty if that half is left alone. This lets all ranks make the same call, of which only the first
// has any effect.
struct Change {
  std::string model;
  std::string optimizer;

  bool Repeats(const Change& earlier) const {
    return !(model.empty() && optimizer.empty()) && (model.empty() || model == earlier.model) &&
           (optimizer.empty() || optimizer == earlier.optimizer);
  }

  // Combines this change with an earlier one. A change with no fingerprints may have touched
  // anything, so the result is then empty too.
  Change After(const Change& earlier) const {
    if (model.empty() && optimizer.empty()) return {};
    return {model.empty() ? earlier.model : model,
            optimizer.empty() ? earlier.optimizer : optimizer};
  }
};

// What the copies of shard 0 hold of the job's record; see recording.h.
struct RecordState {
  std::uint64_t serial = 0;
  // How many bytes have been appended. If absent, the next entry must replace all earlier ones.
  std::optional<std::uint64_t> appended_bytes;
  bool is_too_large = false;
};

class Job {
 public:
  enum class Presence : std::uint8_t {
    kAbsent,   // The job does not exist. This object only queues the requests that name it.
    kOffline,  // The job exists only in its snapshots, or is suspended.
    kLoaded,
  };

  Job(Cluster& cluster, std::string name);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  bool idle() const {
    return operations.idle() && archive.idle() && checks.idle() && amends.idle();
  }
  // Fails if kMaxQueuedOperations requests are waiting already.
  absl::Status CheckQueueRoom() const;

  // Overrides the policy with the fields that `wanted` has. Returns true if that changed
  // `own_policy`.
  bool AdoptPolicy(const v1::JobPolicy& wanted);

  void Reply(const Request& request, v1::CoordinatorMessage message);
  void Reply(const Request& request, const absl::Status& status);
  // Returns a callback that replies only to a failure. The operation sends its own success.
  OperationQueue::Done ReplyIfFailed(const Request& request);

  // Forgets a trainer that has no rank or slot, and ends its hold or write. Dismiss also tells the
  // trainer why.
  void Remove(PeerId peer);
  void Dismiss(PeerId peer, const absl::Status& reason);
  // Ends the trainer's session, but keeps its record. Call it before taking its rank or slot away:
  // a trainer that learned of the next attempt could scatter into it.
  void Fence(PeerId peer, const absl::Status& reason);

  // Whether a change of the weights waits for the trainer's Seen.
  bool AwaitsSeenOf(const Trainer& trainer) const;

  // Ends every operation and session with `reason`, because the cluster epoch is over. With
  // `suspend`, the job keeps its state in case the shards do too; see reinstating.h.
  void GoOffline(const absl::Status& reason, bool suspend);
  // Clears the state that is valid only while the job is in the shards' memory.
  void Unload();
  // Marks the job as nonexistent, and removes it from the catalog.
  void Forget();
  // Refuses all use of the job until a snapshot is restored.
  void MarkDamaged(const std::string& cause);

  v1::Command NewCommand() const;
  std::uint64_t NextVersion() const { return view.stamp().version() + 1 + version_gap; }

  // Reserves the shards' memory under a new job id, and `state_bytes` as Reserve does. On failure
  // no memory is kept.
  Task Allocate(v1::JobSpec new_spec, std::uint64_t state_bytes = 0);
  Task Deallocate();
  // Takes what each shard has reserved, and adds the coordinator's part.
  void SetFootprints(std::vector<TierBytes> of_shards);
  // Reserves room in shard 0's memory limit for the job's spec, and for `state_bytes` of buffers
  // and trainer states.
  absl::Status Reserve(std::uint64_t state_bytes);

  // Sends the view to every attached trainer, or to one.
  void Publish(bool wants_seen = false);
  void SendView(PeerId peer);
  // Moves the shards to the view's stamp, and publishes it.
  void Advance(bool wants_seen = false);
  // Ends once all trainers have seen the latest view, which must want that.
  Task AwaitSeen();
  // Drops the attempt's gradients, and fails the ranks that had finished. Elastic trainers start
  // over, and get an error only if `cause` is not ABORTED. A sealed step goes on regardless.
  void Void(const absl::Status& cause);

  // These two enclose a write or a restore. Each ends once all trainers have seen the new view. The
  // standbys and the record stay as they were until the end, so a fault before it can return to
  // them.
  Task BeginChange(std::string reason);
  Task EndChange();

  absl::Status CheckExists() const;
  absl::Status CheckLoaded() const;
  absl::Status CheckUsable() const;  // Fails unless the job is loaded and undamaged.

  void UpdateCatalog();
  void Log(Severity severity, const std::string& message);

  Cluster& cluster;
  const std::string name;
  v1::JobPolicy own_policy;  // The settings that the job's trainers have chosen.
  Policy policy;             // The daemon's settings, overridden by `own_policy`.
  Presence presence = Presence::kAbsent;
  std::string offline_reason;
  bool suspended = false;      // It is offline, but the shards may still have its memory.
  bool lost_its_head = false;  // That memory follows from a snapshot in another directory.
  bool reviving = false;       // Its first load in this cluster epoch has not ended.
  bool loading = false;        // A load from its head is queued or under way.
  bool unloading = false;      // It is giving its memory to another job.
  bool unloaded = false;       // It is offline only to leave room, and loads when it is used.
  bool being_deleted = false;  // A deletion is under way, so its folder may be gone already.
  Seconds used_at{};           // When it last had a trainer.
  Seconds frozen_read_at{};    // When its frozen files were last written, or read in full.
  v1::JobSpec spec;
  std::vector<TierBytes> footprints;       // By shard, while loaded.
  std::vector<std::uint64_t> annex_bytes;  // The part of each that came with the latest seal.
  absl::Status
      growth_failure;  // Why the job did not grow. The ranks hear of it when they ask again.
  Copies copies;
  RecordState record;
  Seconds tend_standbys_at{};
  Seconds standby_pause{};     // Grows while standbys keep failing.
  std::string why_no_standby;  // Why the latest try to add or fill one failed.
  v1::JobState state;
  v1::JobView view;
  std::uint64_t version_gap = 0;  // How many numbers the next change of the weights skips.
  // The latest Apply, which is kept for a shard that turns out to have missed it.
  std::optional<v1::Command> last_update;

  std::map<PeerId, Trainer> trainers;
  std::map<std::uint32_t, PeerId> claims;           // The holder of each rank.
  std::vector<std::shared_ptr<HoldOrWrite>> holds;  // The readers that share the current hold.
  std::deque<PeerId> slot_queue;            // Elastic trainers that wait for a slot, in order.
  std::vector<v1::StalledTrainer> stalled;  // See JobStatus.stalled.
  std::uint32_t world_size = 0;             // The number of slots in a step.
  Attempt attempt;
  int voids_in_a_row = 0;  // Counts only attempts of elastic steps.
  int losses = 0;          // How many elastic trainers have failed in a slot since the last step.
  std::string last_loss;   // Why the latest loss happened.
  // For each rank of the run that created the job, whether it has yet to attach.
  std::vector<bool> awaited_ranks;
  std::uint64_t changes = 0;  // Counts steps, writes and restores.
  Seconds commit_cost{};      // How long the latest step took to seal and record.

  v1::SnapshotList snapshots;
  std::set<std::string> current_snapshots;  // The snapshots that equal the job's present state.
  std::string lent_snapshot;  // The latest that was cut with lent patches. It is never current.
  // The names of the snapshots that forks are being made from, which must not be deleted meanwhile.
  std::vector<std::weak_ptr<const std::string>> being_forked;
  // The head's files of frozen tensors, if they still match the tensors in memory.
  std::optional<std::vector<v1::SnapshotFile>> frozen_files;
  Change last_change;  // What writes and restores have changed since the last step.
  // Snapshots whose commit or restore failed, and that may have become the head all the same.
  std::vector<v1::SnapshotInfo> doubtful_heads;
  std::shared_ptr<Save> save;  // The latest snapshot that was cut.
  // The step and time of the latest cut or restore, from which automatic snapshots are scheduled.
  std::uint64_t scheduled_from_step = 0;
  Seconds scheduled_from{};
  Seconds snapshot_cost{};  // How long the latest snapshot of the usual kind took, if any.
  std::string snapshot_error;
  // The result of saving the job for a stop or a resize; see Park.
  std::optional<absl::Status> parked;
  Tally tally;

  // The queues come last, since their operations refer to the other members.

  // Works on the live state: steps, cuts, writes, restores and holds.
  OperationQueue operations;
  // Writes and deletes snapshots. While `operations` is busy, nothing else adds work here.
  OperationQueue archive;
  // Verifies snapshots.
  OperationQueue checks;
  // Answers each Amend once it is in the record.
  OperationQueue amends;

 private:
  void DropAttempt();
  std::uint64_t CountedBytes(std::uint64_t state_bytes) const;
  absl::Status CheckFits(std::uint64_t counted_bytes) const;
  void SetReserved(std::uint64_t counted_bytes);

  std::uint64_t spec_bytes_ = 0;
  std::uint64_t reserved_bytes_ = 0;  // The coordinator's part of shard 0's footprint.
};

}  // namespace paramd::server
