#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "paramd/v1/admin.pb.h"
#include "paramd/v1/control.pb.h"
#include "server/snapshot/store.h"
#include "tests/cc/simulation/journal.h"
#include "tests/cc/simulation/model.h"

namespace paramd::simulation {

// Knows what the job should hold, and reports to the journal whatever differs. It sees messages and
// files, and never the insides of the coordinator or a shard.
class Referee {
 public:
  struct Snapshot {
    const State* state;
    v1::Manifest manifest;
  };

  Referee(Journal& journal, const snapshot::Store& store) : journal_(journal), store_(store) {}

  // Null before the job is created.
  const State* live() const { return live_; }
  std::uint64_t commits() const { return committed_.size(); }
  // Null if the disk has none of that name.
  const Snapshot* FindSnapshot(const std::string& name) const;
  const std::map<std::string, Snapshot>& snapshots() const { return snapshots_; }
  // Whether the attempt follows a write that broke off, so that the shards may hold anything.
  bool IsDamaged(const v1::Stamp& stamp) const;

  bool IsStandby(std::uint64_t copy_id) const { return standbys_.contains(copy_id); }

  // These report events. Commands are reported at the time that they are sent.
  void OnFinish(const Batch& batch);
  void OnCommand(std::uint32_t member, const v1::Command& command);
  // A step may be reported again when its job is reinstated.
  void OnCommit(const v1::StepOutcome& outcome);
  // A coordinator that has been deposed announces a step.
  void OnLateCommit(const v1::StepOutcome& outcome);
  void OnWriteGrant() { write_.emplace(); }
  void OnEndWrite(const v1::TrainerMessage::EndWrite& end);
  void OnDiskWork();
  // A slot was leased again, although its lost holder may have scattered. The seal finds out.
  void OnSlotInDoubt(const v1::Stamp& stamp) { in_doubt_.insert(AttemptOf(stamp)); }
  bool HasSlotInDoubt(const v1::Stamp& stamp) const { return in_doubt_.contains(AttemptOf(stamp)); }

  // These excuse a loss, after a kill, a reported failure or an operator's request.
  void AllowRollback() { may_roll_back_ = true; }
  void AllowRollbackUnlessSaved();
  // A write or a restore that is under way leaves the primaries of no use.
  void OnShardLost() { may_roll_back_ |= is_changing_; }
  // This is an excuse unless the job was said to survive it.
  void OnNodeLost();
  void OnMemoryLost() {
    may_roll_back_ = true;
    survives_node_ = false;
  }
  // The cluster serves, and its coordinator knows of every fault so far.
  void OnWhole(v1::Survival survives);
  void AllowDeletion(const std::string& snapshot) { doomed_snapshots_.insert(snapshot); }
  void AllowJobDeletion() { job_is_doomed_ = true; }

  // These check what shards hold, and what trainers are told.
  void CheckValues(Invariant invariant, const v1::Stamp& stamp, TensorId tensor, v1::Part part,
                   const Values& values);
  void CheckRead(const v1::Stamp& stamp, const Tensors& weights);
  void CheckView(const v1::JobView& view);
  void CheckApplied(const Batch& batch, const v1::StepOutcome& outcome);
  void CheckNotApplied(const Batch& batch, const v1::JobView& view);
  void CheckRejoin(const v1::JobView& before, const v1::JobView& after, bool told_of_rollback);

 private:
  using AttemptId = std::pair<std::uint64_t, std::uint64_t>;  // The job's id, and the attempt.
  static AttemptId AttemptOf(const v1::Stamp& stamp) { return {stamp.job_id(), stamp.attempt()}; }

  using VersionId = std::array<std::uint64_t, 3>;  // The job's id, the version and the step.
  static VersionId VersionOf(const v1::Stamp& stamp) {
    return {stamp.job_id(), stamp.version(), stamp.step()};
  }

  struct Standby {
    std::uint64_t job_id = 0;
    std::uint32_t shard = 0;
  };

  struct Write {
    std::optional<TensorId> tensors;  // How many it replaced, once it has ended.
  };

  // The state that the attempt starts from. Null while it is being written, or damaged.
  const State* StateAt(const v1::Stamp& stamp) const;
  const State* StateIn(const v1::JobView& view) const;
  bool CheckSlots(const std::vector<Batch>& batches);
  void OnJobCommand(const v1::Command& command);
  void CommitSealed();
  void OnReinstate(const v1::Stamp& stamp);

  // In referee_snapshots.cc.
  void OnVerify(const v1::Command& command);
  void OnLoad(const v1::Command& command);
  void OnReadable(const v1::Stamp& stamp);
  void Recover(const State& loaded);
  void InspectManifests(const std::vector<std::string>& names);
  void InspectHead();
  void CheckContents(const Snapshot& snapshot);

  Journal& journal_;
  const snapshot::Store& store_;

  std::deque<State> states_;
  const State* live_ = nullptr;
  std::map<AttemptId, const State*> starts_;
  std::map<AttemptId, const State*> committed_;  // The state that each attempt led to.
  std::map<AttemptId, std::vector<Batch>> finished_;
  std::set<AttemptId> reported_void_;
  std::set<AttemptId> in_doubt_;
  std::map<VersionId, const State*> versions_;
  std::map<std::uint64_t, Standby> standbys_;  // By their own ids.
  v1::Stamp sealed_;
  v1::Stamp applied_;  // That of the latest Apply, which is sent before its step is reported.
  std::set<std::pair<std::uint64_t, std::uint64_t>> epochs_;

  std::map<std::string, Snapshot> snapshots_;
  std::string head_;
  const State* cut_ = nullptr;  // The state that the latest Save captured.
  // The state being restored, until the restore ends or the job is allocated again.
  // From when a restore sets the head until it loads: what the shards still hold.
  const State* before_restore_ = nullptr;
  const State* loading_ = nullptr;
  std::set<std::string> verified_;  // The snapshots that were verified since the job was allocated.
  bool job_is_blank_ = false;       // Allocated, and neither written nor loaded yet.
  std::optional<Write> write_;
  bool is_changing_ = false;  // A write or a restore is under way.
  bool damaged_ = false;
  bool may_roll_back_ = false;
  bool survives_node_ = false;
  std::set<const State*> rolled_back_;
  std::set<std::string> doomed_snapshots_;
  bool job_is_doomed_ = false;
};

}  // namespace paramd::simulation
