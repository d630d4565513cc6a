// Steps, reads and reports. referee_snapshots.cc has snapshots, restores, writes and recovery.
#include "tests/cc/simulation/referee.h"

#include <algorithm>
#include <cmath>

namespace paramd::simulation {
namespace {

using enum Invariant;

bool Same(const google::protobuf::Message& a, const google::protobuf::Message& b) {
  return a.SerializeAsString() == b.SerializeAsString();
}

// The model says nothing of how long a step takes.
bool Same(v1::StepOutcome reported, const v1::StepOutcome& modelled) {
  const double seconds = reported.seconds();
  reported.clear_seconds();
  return seconds >= 0 && reported.SerializeAsString() == modelled.SerializeAsString();
}

}  // namespace

const State* Referee::StateAt(const v1::Stamp& stamp) const {
  const auto found = starts_.find(AttemptOf(stamp));
  return found == starts_.end() ? nullptr : found->second;
}

const State* Referee::StateIn(const v1::JobView& view) const {
  return view.writing() ? nullptr : StateAt(view.stamp());
}

bool Referee::IsDamaged(const v1::Stamp& stamp) const {
  return starts_.contains(AttemptOf(stamp)) && StateAt(stamp) == nullptr;
}

void Referee::OnFinish(const Batch& batch) { finished_[AttemptOf(batch.stamp)].push_back(batch); }

// Every shard gets the same commands, so those for shard 0 stand for all.
void Referee::OnCommand(std::uint32_t member, const v1::Command& command) {
  const std::uint64_t id = command.stamp().job_id();
  if (command.has_drop() || command.advance().writable()) survives_node_ = false;
  if (command.allocate().standby_of() != 0) {
    standbys_[id] = {command.allocate().standby_of(), command.allocate().shard()};
  }
  if (command.allocate().unfilled()) return;
  const auto standby = standbys_.find(id);
  if (standby == standbys_.end()) {
    if (member == 0) OnJobCommand(command);
  } else if (standby->second.shard == 0 && (command.has_reinstate() || command.has_save())) {
    v1::Command for_job = command;
    for_job.mutable_stamp()->set_job_id(standby->second.job_id);
    OnJobCommand(for_job);
  }
}

void Referee::OnNodeLost() {
  if (survives_node_) journal_.Reach("lost a node that standbys cover");
  may_roll_back_ |= !std::exchange(survives_node_, false);
}

void Referee::OnWhole(v1::Survival survives) {
  survives_node_ = survives == v1::NODE;
  if (survives != v1::SURVIVAL_UNKNOWN) may_roll_back_ = false;
}

void Referee::OnJobCommand(const v1::Command& command) {
  const v1::Stamp& stamp = command.stamp();
  if (command.has_begin_epoch()) {
    journal_.Expect(kFencing, epochs_.emplace(stamp.epoch().number(), stamp.epoch().id()).second,
                    "epoch ", stamp.epoch().number(), " began twice");
  } else if (command.has_allocate()) {
    job_is_blank_ = true;
    loading_ = before_restore_ = nullptr;
    verified_.clear();
    write_.reset();
  } else if (command.has_seal()) {
    journal_.Expect(kMatchesReference, !damaged_, "a damaged job is taking a step");
    sealed_ = stamp;
  } else if (command.has_verify()) {
    OnVerify(command);
  } else if (command.has_save() && !command.save().frozen_only()) {
    journal_.Expect(kWholeSnapshots, !damaged_, "a damaged job is being saved");
    cut_ = live_;
  } else if (command.has_load()) {
    OnLoad(command);
  } else if (command.has_advance()) {
    is_changing_ = command.advance().writable();
    if (!is_changing_) OnReadable(stamp);
  } else if (command.has_apply()) {
    applied_ = stamp;
  } else if (command.has_reinstate()) {
    OnReinstate(stamp);
  }
}

// The last epoch may have ended between the record of a step or a change, and the news of it.
void Referee::OnReinstate(const v1::Stamp& stamp) {
  journal_.Reach("reinstated job");
  if (!versions_.contains(VersionOf(stamp)) && is_changing_) {
    journal_.Reach("recalled a change that nobody had heard of");
    OnReadable(stamp);
  } else if (!versions_.contains(VersionOf(stamp))) {
    journal_.Reach("recalled a step that nobody had heard of");
    CommitSealed();
    versions_[VersionOf(stamp)] = live_;
  } else if (is_changing_) {
    journal_.Reach("undid half a change");
  }
  const auto found = versions_.find(VersionOf(stamp));
  if (!journal_.Expect(kMatchesReference, found != versions_.end(), "half a write was kept"))
    return;
  if (found->second != live_ || damaged_) Recover(*found->second);
  is_changing_ = damaged_ = job_is_blank_ = false;
  loading_ = before_restore_ = nullptr;
  write_.reset();
  verified_.clear();
  starts_[AttemptOf(stamp)] = live_;
}

bool Referee::CheckSlots(const std::vector<Batch>& batches) {
  bool whole = !batches.empty();
  for (std::uint32_t slot = 0; const Batch& batch : batches) {
    whole &= batch.slot == slot++ && batch.slots == batches.size();
  }
  return journal_.Expect(kExactlyOnce, whole, "attempt ", sealed_.attempt(), " committed with ",
                         batches.size(), " batches, which are not one for each slot");
}

void Referee::OnCommit(const v1::StepOutcome& outcome) {
  if (outcome.step() != live_->step()) CommitSealed();
  if (!Same(outcome, live_->last)) {
    journal_.Expect(kExactlyOnce, false, "the outcome is {", outcome.ShortDebugString(),
                    "}, but the finished batches give {", live_->last.ShortDebugString(), "}");
  }
}

// It may have had every answer before it was deposed, and its successor then has the step too.
void Referee::OnLateCommit(const v1::StepOutcome& outcome) {
  const auto is_that_step = [&](const auto& entry) { return Same(outcome, entry.second->last); };
  const bool is_pending = outcome.step() == live_->step() + 1 && sealed_.step() == live_->step();
  journal_.Expect(kFencing,
                  may_roll_back_ || is_pending || std::ranges::any_of(committed_, is_that_step),
                  "a deposed coordinator has committed step ", outcome.step());
}

void Referee::CommitSealed() {
  const AttemptId attempt = AttemptOf(sealed_);
  std::vector<Batch>& batches = finished_[attempt];
  std::ranges::sort(batches, {}, &Batch::slot);
  if (!CheckSlots(batches)) return;
  for (const Batch& batch : batches) {
    journal_.Expect(kTrueReads, batch.weights == live_->weights, "batch ", batch.number,
                    " was computed on other weights than those of step ", live_->step());
    if (!batch.norm) continue;
    journal_.Reach("measured norm");
    const double norm = State::NormOfSums(batches);
    journal_.Expect(kTrueReads, *batch.norm == norm || std::abs((*batch.norm / norm) - 1) < 1e-9,
                    "batch ", batch.number, " was told the norm ", *batch.norm, ", not ", norm);
  }
  const bool has_patch = std::ranges::any_of(batches, [](const Batch& x) { return !!x.Patched(); });
  if (has_patch) journal_.Reach("committed patch");
  if (batches.front().Halved()) {
    journal_.Reach(batches.front().HalvesEarly() ? "reopened sums" : "edited gradient");
  }
  journal_.Expect(kTrueReports, !reported_void_.contains(attempt), "attempt ", attempt.second,
                  " committed after a trainer was told that it was void");

  live_ = &states_.emplace_back(live_->AfterStep(batches));
  journal_.Expect(kExactlyOnce, committed_.emplace(attempt, live_).second, "attempt ",
                  attempt.second, " committed twice");
  starts_[{attempt.first, attempt.second + 1}] = live_;
  const bool is_skipped = live_->last.skipped();
  const bool moves = has_patch || !is_skipped;
  const v1::Stamp& stamp = moves ? applied_ : sealed_;
  if (!moves || applied_.attempt() == attempt.second + 1) {
    versions_[{attempt.first, stamp.version(), live_->step()}] = live_;
  }
  journal_.Reach(is_skipped ? "skipped step" : "applied step", live_->step());
}

void Referee::CheckValues(Invariant invariant, const v1::Stamp& stamp, TensorId tensor,
                          v1::Part part, const Values& values) {
  const State* state = StateAt(stamp);
  if (!journal_.Expect(invariant, state != nullptr, "version ", stamp.version(),
                       " was read before it was whole")) {
    return;
  }
  if (const Values& expected = state->values(tensor, part); values != expected) {
    journal_.Expect(invariant, false, "the ", v1::Part_Name(part), " of tensor ", tensor,
                    " at step ", state->step(), " is ", Show(values), ", not ", Show(expected));
  }
}

void Referee::CheckRead(const v1::Stamp& stamp, const Tensors& weights) {
  for (TensorId tensor = 0; tensor < kTensors; ++tensor) {
    CheckValues(kTrueReads, stamp, tensor, v1::WEIGHT, weights[tensor]);
  }
}

void Referee::CheckView(const v1::JobView& view) {
  if (view.writing()) return;
  journal_.Expect(kTrueReports, view.damage().empty() != IsDamaged(view.stamp()), "view ",
                  view.serial(), " is wrong about damage");
  if (!view.damage().empty()) return;
  const State* state = StateAt(view.stamp());
  journal_.Expect(kTrueReports,
                  state != nullptr && view.stamp().step() == state->step() &&
                      Same(view.last(), state->last) && Same(view.commit(), state->commit),
                  "view ", view.serial(), " does not describe the job's last step");
}

void Referee::CheckApplied(const Batch& batch, const v1::StepOutcome& outcome) {
  const auto result = committed_.find(AttemptOf(batch.stamp));
  journal_.Expect(kTrueReports, result != committed_.end() && Same(outcome, result->second->last),
                  "batch ", batch.number, " was given an outcome that is not its own");
}

void Referee::CheckNotApplied(const Batch& batch, const v1::JobView& view) {
  reported_void_.insert(AttemptOf(batch.stamp));
  const auto result = committed_.find(AttemptOf(batch.stamp));
  const State* present = StateIn(view);
  if (result == committed_.end() || present == nullptr) return;
  journal_.Expect(kTrueReports, !present->DescendsFrom(*result->second), "batch ", batch.number,
                  " was reported void, but the job holds it");
}

void Referee::CheckRejoin(const v1::JobView& before, const v1::JobView& after,
                          bool told_of_rollback) {
  const State* left = StateIn(before);
  const State* found = StateIn(after);
  if (!rolled_back_.contains(left) || found == nullptr || found->DescendsFrom(*left)) return;
  // A trainer that finds the job further on than it left it has no step to repeat.
  if (found->step() > left->step()) return;
  journal_.Reach("announced rollback");
  journal_.Expect(kTrueReports, told_of_rollback, "a trainer cannot tell that its step ",
                  before.stamp().step(), " was rolled back");
}

}  // namespace paramd::simulation
