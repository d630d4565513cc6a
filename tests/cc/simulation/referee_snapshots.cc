// Follows the snapshot directory, and what replaces the live state: writes, restores and recovery.
#include <algorithm>
#include <span>

#include "core/file.h"
#include "core/snapshot/layout.h"
#include "core/snapshot/manifest.h"
#include "core/snapshot/pieces.h"
#include "tests/cc/simulation/referee.h"

namespace paramd::simulation {
namespace {

using enum Invariant;

snapshot::JobPaths PathsIn(const snapshot::Store& store) {
  return snapshot::JobPaths::Of(store.root(), kJob).value();
}

}  // namespace

const Referee::Snapshot* Referee::FindSnapshot(const std::string& name) const {
  const auto found = snapshots_.find(name);
  return found == snapshots_.end() ? nullptr : &found->second;
}

void Referee::OnVerify(const v1::Command& command) {
  for (const auto& [name, snapshot] : snapshots_) {
    if (std::ranges::equal(snapshot.manifest.files(), command.verify().files(), {},
                           &v1::SnapshotFile::name, &v1::SnapshotFile::name)) {
      verified_.insert(name);
    }
  }
}

void Referee::OnLoad(const v1::Command& command) {
  const auto source = std::ranges::find_if(snapshots_, [&](const auto& entry) {
    return std::ranges::equal(entry.second.manifest.files(), command.load().files(), {},
                              &v1::SnapshotFile::name, &v1::SnapshotFile::name);
  });
  if (!journal_.Expect(kWholeSnapshots, source != snapshots_.end(),
                       "the shards are to load files that are no snapshot")) {
    return;
  }
  loading_ = source->second.state;
  before_restore_ = nullptr;
  if (job_is_blank_) {
    journal_.Expect(kSoundHead, source->first == head_, "the job recovers to ", source->first,
                    ", but its head is ", head_);
    Recover(*loading_);
  } else if (command.load().weights_only()) {
    loading_ = &states_.emplace_back(live_->AfterWrite(loading_->weights));
    journal_.Reach("restored weights", source->first);
  }
}

void Referee::Recover(const State& loaded) {
  journal_.Reach(live_ == &loaded ? "recovery without loss" : "rollback");
  journal_.Expect(kNoLoss, live_ == &loaded || may_roll_back_ || damaged_,
                  "the job went from step ", live_->step(), " back to step ", loaded.step(),
                  ", though every shard had a copy");
  for (; live_ != nullptr && live_ != &loaded; live_ = live_->parent) rolled_back_.insert(live_);
  live_ = &loaded;
  may_roll_back_ = false;
}

void Referee::AllowRollbackUnlessSaved() {
  const Snapshot* head = FindSnapshot(head_);
  may_roll_back_ |= head == nullptr || head->state != live_;
}

void Referee::OnEndWrite(const v1::TrainerMessage::EndWrite& end) {
  if (write_) write_->tensors = end.frozen_unchanged() ? kTrainableTensors : kTensors;
}

void Referee::OnReadable(const v1::Stamp& stamp) {
  if (const std::optional<Write> write = std::exchange(write_, std::nullopt)) {
    journal_.Reach(write->tensors ? "write" : "write that broke off");
    damaged_ = !write->tensors;
    if (write->tensors) {
      live_ = &states_.emplace_back(live_->AfterWrite(WeightsToWrite(stamp), *write->tensors));
    }
  } else if (loading_ != nullptr) {
    live_ = std::exchange(loading_, nullptr);
    damaged_ = false;
  } else if (job_is_blank_) {
    journal_.Expect(kSoundHead, snapshots_.empty(), "the job was created over its snapshots");
    live_ = &states_.emplace_back();
    may_roll_back_ = damaged_ = false;
  }
  job_is_blank_ = false;
  const State* in_memory = before_restore_ != nullptr ? before_restore_ : live_;
  starts_[AttemptOf(stamp)] = damaged_ ? nullptr : in_memory;
  if (!damaged_) versions_[{stamp.job_id(), stamp.version(), in_memory->step()}] = in_memory;
}

void Referee::OnDiskWork() {
  std::vector<std::string> names;
  const std::vector<std::string> entries = ListDirectory(PathsIn(store_).manifests()).value();
  for (const std::string& entry : entries) {
    if (const auto name = snapshot::SnapshotOfManifest(entry)) names.push_back(*name);
  }
  if (names.empty() && job_is_doomed_ && !snapshots_.empty()) {
    journal_.Reach("deleted job");
    snapshots_.clear();
    verified_.clear();
  }
  InspectManifests(names);
  InspectHead();
}

void Referee::InspectManifests(const std::vector<std::string>& names) {
  std::erase_if(snapshots_, [&](const auto& entry) {
    const auto& [name, snapshot] = entry;
    if (std::ranges::count(names, name) > 0) return false;
    verified_.erase(name);
    const bool on_request = doomed_snapshots_.contains(name);
    journal_.Reach(on_request ? "deleted snapshot" : "pruned snapshot", name);
    journal_.Expect(kWholeSnapshots, on_request || snapshot.manifest.info().automatic(),
                    "snapshot ", name, " vanished");
    return true;
  });
  for (const std::string& name : names) {
    if (snapshots_.contains(name)) continue;
    absl::StatusOr<v1::Manifest> manifest = store_.Read(kJob, name);
    if (!journal_.Expect(kWholeSnapshots, manifest.ok(), manifest.status().message())) return;
    journal_.Reach(cut_ == live_ ? "snapshot" : "snapshot overtaken by a step", name);
    CheckContents(snapshots_[name] = {cut_, *std::move(manifest)});
  }
  const std::vector<std::string> pool = ListDirectory(PathsIn(store_).pool()).value();
  for (const auto& [name, snapshot] : snapshots_) {
    for (const v1::SnapshotFile& file : snapshot.manifest.files()) {
      journal_.Expect(kWholeSnapshots, std::ranges::binary_search(pool, file.name()), "snapshot ",
                      name, " lacks ", file.name());
    }
  }
}

void Referee::CheckContents(const Snapshot& snapshot) {
  const auto& [state, manifest] = snapshot;
  Tensors weights{};
  Tensors momenta{};
  std::vector<snapshot::PieceMemory> pieces;
  for (TensorId tensor = 0; tensor < kTensors; ++tensor) {
    const v1::TensorSpec& spec = TensorOf(Spec(), tensor);
    const auto add = [&](v1::Part part, std::span<float> into) {
      pieces.push_back({spec.name(), part, v1::F32, 0, View::OfHost(into), !spec.trainable()});
    };
    add(v1::MASTER, weights[tensor]);
    if (spec.trainable()) add(v1::FIRST_MOMENT, momenta[tensor]);
  }
  const absl::Status loaded = snapshot::LoadPieces(store_.root(), kJob, manifest.files(), pieces);
  journal_.Expect(kWholeSnapshots, loaded.ok(), loaded.message());

  const v1::JobState& saved = manifest.state();
  const bool arrays_match =
      weights == state->weights && (manifest.info().weights_only() || momenta == state->momenta);
  const bool state_matches =
      manifest.info().step() == state->step() && saved.step() == state->step() &&
      saved.commit().attempt() == state->commit.attempt() &&
      (state->step() == 0 || saved.trainer_states(0) == state->trainer_state);
  journal_.Expect(kWholeSnapshots, arrays_match && state_matches, "snapshot ",
                  manifest.info().name(), " differs from step ", state->step(), " at its cut");
}

void Referee::InspectHead() {
  const absl::StatusOr<std::string> text = ReadFile(PathsIn(store_).head(), kKiB);
  const std::string previous =
      std::exchange(head_, text.ok() ? snapshot::DecodeHead(*text).value() : "");
  if (snapshots_.empty() && (previous.empty() || job_is_doomed_)) return;
  const Snapshot* head = FindSnapshot(head_);
  if (!journal_.Expect(kSoundHead, head != nullptr && !head->manifest.info().weights_only(),
                       "the head '", head_, "' cannot be restored")) {
    return;
  }
  // A restore has happened once its head is set, even if the epoch ends before it does.
  if (head_ != previous && verified_.contains(head_)) {
    if (head->state->step() < live_->step()) journal_.Reach("restored an older step", head_);
    before_restore_ = std::exchange(live_, head->state);
  }
  journal_.Expect(kSoundHead, live_->DescendsFrom(*head->state), "the head ", head_, ", of step ",
                  head->state->step(), ", is no ancestor of the live step ", live_->step());
}

}  // namespace paramd::simulation
