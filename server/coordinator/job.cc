#include "server/coordinator/job.h"

#include <algorithm>

#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/buffers.h"
#include "server/coordinator/recording.h"

namespace paramd::server {

Job::Job(Cluster& cluster, std::string name)
    : cluster(cluster), name(std::move(name)), policy(cluster.settings().policy) {
  cluster.jobs[this->name] = this;
}

Job::~Job() { cluster.jobs.erase(name); }

absl::Status Job::CheckQueueRoom() const {
  if (operations.size() + archive.size() + checks.size() + amends.size() < kMaxQueuedOperations) {
    return absl::OkStatus();
  }
  return ResourceExhausted("job ", Quoted(name), " has ", kMaxQueuedOperations,
                           " requests waiting already");
}

bool Job::AdoptPolicy(const v1::JobPolicy& wanted) {
  if (wanted.has_snapshot_every_steps()) {
    policy.snapshot_every_steps = wanted.snapshot_every_steps();
  }
  if (wanted.has_snapshot_every_seconds()) {
    policy.snapshot_every = Seconds(wanted.snapshot_every_seconds());
  }
  if (wanted.has_keep_snapshots()) policy.keep_snapshots = wanted.keep_snapshots();
  if (wanted.has_slot_timeout_seconds()) {
    policy.slot_timeout = Seconds(wanted.slot_timeout_seconds());
  }
  const std::string before = own_policy.SerializeAsString();
  own_policy.MergeFrom(wanted);
  own_policy.DiscardUnknownFields();
  if (own_policy.script().size() > kMaxShownPathBytes) own_policy.clear_script();
  if (own_policy.output_dir().size() > kMaxShownPathBytes) own_policy.clear_output_dir();
  return own_policy.SerializeAsString() != before;
}

void Job::Reply(const Request& request, v1::CoordinatorMessage message) {
  message.set_id(request.id);
  cluster.effects().SendToTrainer(request.peer, message);
}

void Job::Reply(const Request& request, const absl::Status& status) {
  v1::CoordinatorMessage message;
  if (status.ok()) {
    message.mutable_done();
  } else {
    *message.mutable_error() = ToProto(status);
  }
  Reply(request, std::move(message));
}

OperationQueue::Done Job::ReplyIfFailed(const Request& request) {
  return [this, request](const absl::Status& status) {
    if (!status.ok()) Reply(request, status);
  };
}

void Job::Remove(PeerId peer) {
  const auto trainer = trainers.extract(peer);
  if (trainer && trainer.mapped().access) trainer.mapped().access->ended = true;
}

void Job::Fence(PeerId peer, const absl::Status& reason) {
  trainers.at(peer).attached = false;
  Reply({peer, 0}, reason);
}

void Job::Dismiss(PeerId peer, const absl::Status& reason) {
  if (trainers.contains(peer)) Fence(peer, reason);
  Remove(peer);
}

bool Job::AwaitsSeenOf(const Trainer& trainer) const {
  return trainer.attached && view.wants_seen() && trainer.seen_serial < view.serial();
}

void Job::DropAttempt() {
  claims.clear();
  holds.clear();
  slot_queue.clear();
  world_size = 0;
  attempt = {};
  losses = 0;
}

void Job::Unload() {
  DropAttempt();
  suspended = false;
  footprints.clear();
  last_update.reset();
  // Swapping frees their memory, which Clear would keep.
  ModelBuffers().Swap(state.mutable_buffers());
  google::protobuf::RepeatedPtrField<std::string>().Swap(state.mutable_trainer_states());
  current_snapshots.clear();
  frozen_files.reset();
  last_change = {};
  save.reset();
}

void Job::GoOffline(const absl::Status& reason, bool suspend) {
  const auto in_mid_step = [](const auto& entry) { return entry.second.heartbeat.in_mid_step(); };
  if (attempt.waiting_since || std::ranges::any_of(trainers, in_mid_step)) tally.CountVoid();
  while (!trainers.empty()) Dismiss(trainers.begin()->first, reason);
  for (OperationQueue* queue : {&operations, &archive, &checks, &amends}) queue->Cancel(reason);
  if (suspend) {
    DropAttempt();
    suspended = true;
  } else {
    Unload();
  }
  copies = {};  // The next epoch finds out which are left.
  parked.reset();
  if (presence == Presence::kLoaded) presence = Presence::kOffline;
}

void Job::Forget() {
  Unload();
  presence = Presence::kAbsent;
  awaited_ranks.clear();
  own_policy.Clear();
  policy = cluster.settings().policy;
  snapshots.Clear();
  snapshot_error.clear();
  snapshot_cost = {};
  tally = {};
  cluster.effects().ForgetJob(name);
}

void Job::MarkDamaged(const std::string& cause) {
  view.set_damage(absl::StrCat("job ", Quoted(name), " is damaged: ", cause,
                               "; restore a snapshot, or delete the job"));
  cluster.effects().Log({Severity::kError, view.damage(), name});
}

v1::Command Job::NewCommand() const {
  v1::Command command;
  *command.mutable_stamp() = view.stamp();
  return command;
}

Task Job::Allocate(v1::JobSpec new_spec, std::uint64_t state_bytes) {
  view.Clear();
  view.mutable_stamp()->set_job_id(cluster.Random());
  *view.mutable_stamp()->mutable_epoch() = cluster.epoch;
  record = {};
  annex_bytes.clear();
  tend_standbys_at = {};
  for (std::uint32_t shard = 0; shard < cluster.size; ++shard) {
    copies.primaries.push_back({.member = shard, .id = view.stamp().job_id()});
  }
  v1::Command command = NewCommand();
  *command.mutable_allocate()->mutable_spec() = new_spec;
  command.mutable_allocate()->set_shard_count(cluster.size);
  Answers answers;
  Task allocate = cluster.Ask(name, copies.ToPrimaries(command), &answers);
  absl::Status status = co_await allocate;
  if (status.ok()) {
    copies.NoteLasting(answers);
    for (const v1::ShardMessage::Answer& answer : answers) {
      footprints.push_back({.gpu = answer.gpu_bytes(), .host = answer.host_bytes()});
    }
    spec_bytes_ = new_spec.ByteSizeLong();
    reserved_bytes_ = 0;
    // Shard 0 has checked only its tensors, without what the coordinator keeps in the same process.
    status = CheckFits(CountedBytes(state_bytes));
  }
  if (!status.ok()) {
    CO_RETURN_IF_ERROR(co_await Deallocate());
    co_return Annotate(status, "job " + Quoted(name) + " does not fit");
  }
  spec = std::move(new_spec);
  SetReserved(CountedBytes(state_bytes));
  co_return absl::OkStatus();
}

absl::Status Job::Reserve(std::uint64_t state_bytes) {
  const std::uint64_t bytes = CountedBytes(state_bytes);
  if (bytes <= reserved_bytes_) return absl::OkStatus();
  RETURN_IF_ERROR(Annotate(CheckFits(bytes), "job " + Quoted(name) + " cannot grow"));
  SetReserved(bytes);
  return absl::OkStatus();
}

std::uint64_t Job::CountedBytes(std::uint64_t state_bytes) const {
  return std::max<std::uint64_t>(spec_bytes_ + state_bytes, kUncountedJobBytes) -
         kUncountedJobBytes;
}

absl::Status Job::CheckFits(std::uint64_t counted_bytes) const {
  std::uint64_t others = 0;
  for (const auto& [other_name, job] : cluster.jobs) {
    if (job != this && !job->footprints.empty()) others += job->footprints[0].host;
  }
  const std::uint64_t limit = cluster.members.at(0).hello.limit_bytes();
  const std::uint64_t free = limit - std::min(limit, others);
  const std::uint64_t needed = footprints.at(0).host - reserved_bytes_ + counted_bytes;
  if (needed <= free) return absl::OkStatus();
  return ResourceExhausted(
      "shard 0: with its buffers, trainer states and description the job needs ",
      FormatBytes(needed), " here, but only ", FormatBytes(free), " of the ", FormatBytes(limit),
      " limit is free; delete a job or raise --memory-limit");
}

void Job::SetReserved(std::uint64_t counted_bytes) {
  footprints.at(0).host = footprints.at(0).host - reserved_bytes_ + counted_bytes;
  reserved_bytes_ = counted_bytes;
}

Task Job::Deallocate() {
  footprints.clear();
  v1::Command command = NewCommand();
  command.mutable_drop();
  return cluster.Ask(name, std::exchange(copies, {}).ToAll(command));
}

void Job::SetFootprints(std::vector<TierBytes> of_shards) {
  footprints = std::move(of_shards);
  annex_bytes.clear();
  spec_bytes_ = spec.ByteSizeLong();
  reserved_bytes_ = 0;
  SetReserved(CountedBytes(BytesOf(state.buffers()) + TrainerStateBytes(state)));
}

void Job::SendView(PeerId peer) {
  v1::CoordinatorMessage message;
  *message.mutable_view() = view;
  cluster.effects().SendToTrainer(peer, message);
}

void Job::Publish(bool wants_seen) {
  view.set_serial(view.serial() + 1);
  view.set_wants_seen(wants_seen);
  view.mutable_stamp()->set_step(state.step());
  view.clear_last();
  if (state.has_last()) *view.mutable_last() = state.last();
  *view.mutable_commit() = state.commit();
  for (const auto& [peer, trainer] : trainers) {
    if (trainer.attached) SendView(peer);
  }
}

void Job::Advance(bool wants_seen) {
  Publish(wants_seen);
  v1::Command command = NewCommand();
  command.mutable_advance()->set_writable(view.writing());
  cluster.Tell(view.writing() ? copies.ToPrimaries(command) : copies.ToAll(command));
}

void Job::Void(const absl::Status& cause) {
  if (attempt.sealed) return attempt.owed_void.Update(cause);
  const absl::Status reason =
      Annotate(cause, absl::StrCat("step ", state.step(), " was not applied"));
  view.mutable_stamp()->set_attempt(view.stamp().attempt() + 1);
  view.set_void_reason(std::string(reason.message()));
  Advance(/*wants_seen=*/view.writing());
  if (attempt.next_slot > 0) ++voids_in_a_row;
  if (attempt.waiting_since || !view.writing()) tally.CountVoid();
  for (auto& [peer, trainer] : trainers) trainer.slot_began_at = cluster.uptime();
  const Attempt dropped = std::exchange(attempt, {});
  for (const auto& [index, slot] : dropped.finished) {
    if (slot.request) Reply(*slot.request, reason);
  }
  for (const auto& [rank, arrival] : dropped.arrivals) Reply(arrival.request, reason);
  if (absl::IsAborted(cause)) return;
  for (auto& [peer, trainer] : trainers) {
    if (trainer.elastic) trainer.elastic->failure = reason;
  }
}

Task Job::AwaitSeen() {
  const std::uint64_t serial = view.serial();
  co_await Until([&] {
    return std::ranges::all_of(trainers, [&](const auto& entry) {
      return !entry.second.attached || entry.second.seen_serial >= serial;
    });
  });
  co_return absl::OkStatus();
}

Task Job::BeginChange(std::string reason) {
  ++changes;
  current_snapshots.clear();
  frozen_files.reset();
  last_change = {};
  view.set_writing(true);
  view.mutable_stamp()->set_version(NextVersion());
  version_gap = 0;
  view.set_revision(view.stamp().version());
  last_update.reset();
  Void(Aborted(reason));
  // No byte may change while a primary could still pass for the old version.
  v1::Command command = NewCommand();
  command.mutable_advance()->set_writable(true);
  Task advance = cluster.Ask(name, copies.ToPrimaries(command));
  CO_RETURN_IF_ERROR(co_await advance);
  co_return co_await AwaitSeen();
}

Task Job::EndChange() {
  // A restore is not refused for its buffers and trainer states, but they count from here on.
  SetReserved(CountedBytes(BytesOf(state.buffers()) + TrainerStateBytes(state)));
  CO_RETURN_IF_ERROR(co_await RecordAnew(*this));
  for (auto& [shard, standby] : copies.standbys) standby.unfilled = true;
  view.set_writing(false);
  Advance(/*wants_seen=*/true);
  co_return co_await AwaitSeen();
}

absl::Status Job::CheckExists() const {
  if (presence == Presence::kAbsent) return NotFound("there is no job ", Quoted(name));
  return absl::OkStatus();
}

absl::Status Job::CheckLoaded() const {
  RETURN_IF_ERROR(CheckExists());
  if (presence == Presence::kLoaded) return absl::OkStatus();
  return FailedPrecondition("job ", Quoted(name), " is offline: ", offline_reason);
}

absl::Status Job::CheckUsable() const {
  RETURN_IF_ERROR(CheckLoaded());
  return view.damage().empty() ? absl::OkStatus() : FailedPrecondition(view.damage());
}

void Job::UpdateCatalog() {
  v1::CatalogEntry entry;
  entry.set_job(name);
  *entry.mutable_snapshots() = snapshots;
  entry.set_step(state.step());
  *entry.mutable_policy() = own_policy;
  cluster.effects().CatalogJob(entry);
}

void Job::Log(Severity severity, const std::string& message) {
  cluster.effects().Log({severity, absl::StrCat("job ", Quoted(name), ": ", message), name});
}

}  // namespace paramd::server
