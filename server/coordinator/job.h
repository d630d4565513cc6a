// What the coordinator knows of one job. steps.h, access.h and snapshots.h have the operations.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/tiers.h"
#include "server/coordinator/cluster.h"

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

struct Trainer {
  v1::TrainerStatus status;
  bool attached = false;
  bool may_train = false;
  bool missed_step = false;  // One committed between its attach and its claim.
  std::uint64_t seen_serial = 0;
  std::shared_ptr<Lease> lease;
};

// The open attempt at a step.
struct Attempt {
  struct Slot {
    v1::TrainerMessage::Finish finish;
    Request request;
  };

  std::map<std::uint32_t, Slot> finished;  // By rank.
  Time first_finish;
  bool sealed = false;  // Too late to void.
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

  using Done = std::function<void(const absl::Status&)>;

  Job(Cluster& cluster, std::string name) : cluster(cluster), name(std::move(name)) {}

  // Operations run one at a time, in order. `done` is called exactly once. Status shows `phase`
  // while this one runs, and that it waits for `peer`.
  void Enqueue(const char* phase, Task task, Done done, PeerId peer = 0);
  void EnqueueFirst(const char* phase, Task task, Done done);
  void RunOperations();
  bool idle() const { return operations_.empty(); }

  void Reply(const Request& request, v1::CoordinatorMessage message);
  void Reply(const Request& request, const absl::Status& status);
  // A `done` that reports a failure to the request. The operation sends its own success.
  Done ReplyIfFailed(const Request& request);

  // Forgets a trainer that holds no rank, and ends its lease. Dismiss also tells it why.
  void Remove(PeerId peer);
  void Dismiss(PeerId peer, const absl::Status& reason);

  // The epoch is over: every operation and session ends with `reason`.
  void GoOffline(const absl::Status& reason);
  // The job no longer exists.
  void Forget();
  // Only a restore can make the job usable again.
  void MarkDamaged(const std::string& cause);

  v1::Command NewCommand() const;

  // Reserves the shards' memory under a new id. On failure none is kept.
  Task Allocate(v1::JobSpec new_spec);
  Task Deallocate();

  // Sends the view to every attached trainer, or to one.
  void Publish(bool wants_seen = false);
  void SendView(PeerId peer);
  // Moves the shards to the view's stamp, and publishes it.
  void Advance(bool wants_seen = false);
  // Drops the attempt's gradients, and fails the slots that had finished.
  void Void(const absl::Status& cause);

  // Bracket a change of the weights that is no step. Each ends once all trainers know.
  Task BeginChange(std::string reason);
  Task EndChange();

  absl::Status CheckExists() const;
  absl::Status CheckLoaded() const;
  absl::Status CheckUsable() const;  // Loaded and not damaged.

  void Record();
  void Log(Severity severity, const std::string& message);
  v1::JobStatus Describe() const;

  Cluster& cluster;
  const std::string name;
  Presence presence = Presence::kAbsent;
  std::string offline_reason;
  v1::JobSpec spec;
  std::vector<TierBytes> footprints;  // By shard, while loaded.
  v1::JobState state;
  v1::JobView view;

  std::map<PeerId, Trainer> trainers;
  std::map<std::uint32_t, PeerId> claims;  // By rank.
  std::uint32_t world_size = 0;
  Attempt attempt;
  std::uint64_t committed_attempt = 0;

  v1::SnapshotList snapshots;
  std::set<std::string> current_snapshots;  // Those that equal the present state.
  // Files that hold the frozen tensors as they are now.
  std::optional<std::vector<v1::SnapshotFile>> frozen_files;
  Change last_change;  // By writes and restores since the last step.
  std::string snapshot_error;
  std::optional<absl::Status> parked;  // How saving it for the cluster's stop went.

 private:
  struct Operation {
    const char* phase;
    Task task;
    Done done;
    PeerId peer = 0;
    std::optional<Time> started;
  };

  Task AwaitSeen();
  void Unload();
  std::string DescribeWait() const;

  std::list<Operation> operations_;  // Last, since they refer to the rest.
};

}  // namespace paramd::server
