#include "server/coordinator/commit.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/buffers.h"
#include "server/coordinator/contributions.h"
#include "server/coordinator/figures.h"
#include "server/coordinator/recording.h"
#include "server/coordinator/saving.h"
#include "server/coordinator/snapshots.h"
#include "server/coordinator/standbys.h"

namespace paramd::server {
namespace {

using Finish = v1::TrainerMessage::Finish;

// The same value as in torch.nn.utils.clip_grad_norm_.
constexpr double kClipEpsilon = 1e-6;

// Lists the settings with their names, so that a difference can be found and reported.
std::vector<std::pair<std::string, double>> Flatten(const Finish::Settings& settings) {
  std::vector<std::pair<std::string, double>> values = {{"max_grad_norm", settings.max_grad_norm()},
                                                        {"the loss scale", settings.loss_scale()}};
  const google::protobuf::Descriptor& fields = *v1::Group::descriptor();
  const google::protobuf::Reflection& read = *v1::Group::GetReflection();
  for (int index = 0; const v1::Group& group : settings.groups()) {
    for (int i = 0; i < fields.field_count(); ++i) {
      const google::protobuf::FieldDescriptor* field = fields.field(i);
      const bool is_bool = field->type() == google::protobuf::FieldDescriptor::TYPE_BOOL;
      values.emplace_back(
          absl::StrCat(field->name(), " of group ", index),
          is_bool ? static_cast<double>(read.GetBool(group, field)) : read.GetDouble(group, field));
    }
    ++index;
  }
  return values;
}

absl::Status CheckRanksAgree(const Job& job) {
  const Attempt& attempt = job.attempt;
  if (attempt.next_slot > 0) return absl::OkStatus();  // Elastic slots are compared as they finish.
  const Finish& first = attempt.finished.at(0).finish;
  for (const auto& [rank, slot] : attempt.finished) {
    RETURN_IF_ERROR(CheckAgreement("rank", 0, first, rank, slot.finish));
  }
  return CheckSameEdits(job, ContributionsTo(attempt));
}

// The squares of the whole gradient's sums; see ShardMessage.Answer.
struct Squares {
  double raw = 0;
  double edited = 0;
};

// Moves the state, except for its buffers, past the attempt. Returns the update that the shards
// must apply, unless the step is skipped.
std::optional<v1::Command::Apply> Decide(v1::JobState& state, const Attempt& attempt,
                                         const v1::Command::Seal& seal, Squares squares) {
  const Finish::Settings& settings = attempt.finished.at(0).finish.settings();
  const std::uint64_t items = ItemsOf(ContributionsTo(attempt));
  state.clear_trainer_states();
  state.clear_after_step();
  state.clear_is_new_fork();
  state.clear_last();
  for (const auto& [rank, slot] : attempt.finished) {
    if (rank == 0 || slot.request) state.add_trainer_states(slot.finish.trainer_state());
  }
  *state.mutable_groups() = settings.groups();
  state.set_step(state.step() + 1);

  // With no items at all, such as when every label is ignored, the sum is used as it is.
  double scale =
      1 / (static_cast<double>(std::max<std::uint64_t>(items, 1)) * settings.loss_scale());
  const double norm = std::sqrt(squares.edited) * scale;
  v1::StepOutcome& outcome = *state.mutable_last();
  outcome.set_step(state.step());
  outcome.set_grad_norm(std::sqrt(squares.raw) * scale);
  outcome.set_skipped(!std::isfinite(norm + outcome.grad_norm()));
  outcome.set_items(items);
  if (outcome.skipped()) return std::nullopt;

  if (settings.max_grad_norm() > 0) {
    scale *= std::min(1.0, settings.max_grad_norm() / (norm + kClipEpsilon));
  }
  v1::Command::Apply apply;
  *apply.mutable_groups() = settings.groups();
  apply.set_gradient_scale(scale);
  for (const TensorId tensor : seal.tensors()) {
    apply.add_tensor_steps(++(*state.mutable_tensor_steps())[static_cast<int>(tensor)]);
    if (!seal.edits().empty()) apply.add_tensor_scales(EditOf(seal.edits(), tensor).scale());
  }
  return apply;
}

bool ChangesFrozen(const Job& job, const v1::Command::Seal& seal) {
  return std::ranges::any_of(seal.drafts(), [&](const v1::Draft& draft) {
    return !TensorOf(job.spec, draft.tensor()).trainable();
  });
}

// Makes `next` lead to a new version, by the sealed drafts and any `update`.
void AddVersion(const Job& job, const v1::Command::Seal& seal,
                const std::optional<v1::Command::Apply>& update, v1::JobRecord& next) {
  next.mutable_stamp()->set_version(job.NextVersion());
  *next.mutable_update()->mutable_stamp() = next.stamp();
  v1::Command::Apply& apply = *next.mutable_update()->mutable_apply();
  apply = update.value_or(v1::Command::Apply());
  apply.set_drafts_only(!update);
  *apply.mutable_sealed() = job.view.stamp();
  for (const v1::Draft& draft : seal.drafts()) {
    if (draft.state_bytes() == 0) continue;
    next.mutable_state()->mutable_state_bytes()->Resize(job.spec.tensors_size(), 0);
    next.mutable_state()->set_state_bytes(static_cast<int>(draft.tensor()), draft.state_bytes());
  }
  if (ChangesFrozen(job, seal)) next.clear_frozen_files();
}

// Does what a recorded step and recorded drafts have in common. Returns true if the version moves.
bool Adopt(Job& job, v1::JobRecord& next) {
  const bool moves = next.stamp().version() != job.view.stamp().version();
  next.mutable_state()->mutable_buffers()->Swap(job.state.mutable_buffers());
  job.state = std::move(*next.mutable_state());
  *job.view.mutable_stamp() = next.stamp();
  ++job.changes;
  job.current_snapshots.clear();
  job.last_change = {};
  if (!moves) return false;
  // Trainers go on at once: their gathers of the new version wait on the shards, piece by piece.
  job.Publish();
  job.cluster.Tell(job.copies.ToAll(next.update()));
  job.version_gap = 0;
  job.last_update = std::move(*next.mutable_update());
  return true;
}

// Snapshots and readers take frozen tensors, and the weights of a step, for constant. So they are
// waited for, and told, before drafts change either.
Task WarnOfPatches(Job& job, bool changes_frozen) {
  if (changes_frozen) CO_RETURN_IF_ERROR(co_await AwaitArchive(job));
  job.view.set_patched(job.NextVersion());
  job.Publish(/*wants_seen=*/true);
  co_return co_await job.AwaitSeen();
}

// Seals every copy. On failure the attempt is still sealed, for the caller to give up.
Task SealCopies(Job& job, const v1::Command::Seal& seal, Squares& squares) {
  job.attempt.sealed = true;
  v1::Command command = job.NewCommand();
  *command.mutable_seal() = seal;
  Answers answers;
  Task ask = AskPrimariesToCheck(job, command, &answers);
  CO_RETURN_IF_ERROR(co_await ask);
  job.copies.NoteLasting(answers);
  job.annex_bytes.resize(answers.size());
  for (std::size_t shard = 0; const auto& answer : answers) {
    squares.raw += answer.raw_squares();
    squares.edited += answer.edited_squares();
    job.footprints[shard].host += answer.annex_bytes() - job.annex_bytes[shard];
    job.annex_bytes[shard++] = answer.annex_bytes();
  }
  command.mutable_seal()->clear_edits();  // A standby reads sums that are clamped already.
  if (ChangesFrozen(job, seal)) job.frozen_files.reset();
  Task standbys = SealStandbys(job, std::move(command), std::move(answers));
  co_return co_await standbys;
}

const ModelBuffers& ChangedBuffers(const Attempt& attempt) {
  return attempt.finished.at(0).finish.changed_buffers();
}

// Returns the record of the job as the sealed attempt leaves it. The job itself does not change.
v1::JobRecord RecordOfStep(Job& job, const v1::Command::Seal& seal, Squares squares) {
  v1::JobRecord next = DraftRecord(job);
  v1::JobState& state = *next.mutable_state();
  v1::Stamp& stamp = *next.mutable_stamp();
  std::optional<v1::Command::Apply> update = Decide(state, job.attempt, seal, squares);
  AddFigures(job, *state.mutable_last());
  state.mutable_commit()->set_job_id(stamp.job_id());
  state.mutable_commit()->set_attempt(stamp.attempt());
  stamp.set_step(state.step());
  stamp.set_attempt(stamp.attempt() + 1);
  if (update || !seal.drafts().empty()) AddVersion(job, seal, update, next);
  if (!ChangedBuffers(job.attempt).empty()) next.set_buffers_step(state.step());
  next.clear_current_snapshots();
  return next;
}

// Announces a step that has been recorded.
void Commit(Job& job, v1::JobRecord next) {
  const Attempt attempt = std::exchange(job.attempt, {});
  ApplyBufferChanges(*job.state.mutable_buffers(), ChangedBuffers(attempt));
  job.view.set_buffers_step(next.buffers_step());
  job.view.set_discards(0);
  job.voids_in_a_row = job.losses = 0;
  for (auto& [peer, trainer] : job.trainers) {
    trainer.missed_step = trainer.attached && !trainer.status.has_rank();
    trainer.slot_began_at = job.cluster.uptime();
    if (trainer.elastic) trainer.elastic->losses_outlived = 0;
  }
  if (!Adopt(job, next)) job.Advance();
  job.tally.CountStep(job.state.last());
  if (job.state.last().skipped()) {
    job.Log(Severity::kWarning,
            absl::StrCat("skipped step ", job.state.step(), ": the gradient norm is ",
                         job.state.last().grad_norm()));
  }
  job.cluster.effects().CatalogStep(job.name, job.state.last());
  for (const auto& [rank, slot] : attempt.finished) {
    if (slot.request) ReplyWithOutcome(job, *slot.request);
  }
}

absl::Status CheckNotDisplaced(const Job& job) {
  if (!job.cluster.displaced) return absl::OkStatus();
  return FailedPrecondition("another cluster has taken over the snapshot directory");
}

Task SealAndCommit(Job& job, std::uint64_t attempt) {
  // The attempt may become void while its commit waits, or the job may be gone.
  const auto is_over = [&] { return job.view.stamp().attempt() != attempt || !job.attempt.queued; };
  if (job.state.step() == job.state.first_step() && job.view.unsaved_write()) {
    // A write before the first step holds the real initial weights, so it is saved first. A failure
    // shows in the job's status and in `unsaved_write`.
    (co_await SaveAutomatically(job)).IgnoreError();
  }
  if (is_over()) co_return absl::OkStatus();
  const v1::Command::Seal seal =
      SealFor(ContributionsTo(job.attempt), job.attempt.finished.at(0).finish.edits());
  absl::Status status;
  if (ChangesFrozen(job, seal)) status = co_await WarnOfPatches(job, /*changes_frozen=*/true);
  if (is_over()) co_return absl::OkStatus();
  status.Update(CheckNotDisplaced(job));
  if (!status.ok()) {
    job.Void(status);
    co_return absl::OkStatus();
  }
  const Seconds began = job.cluster.uptime();
  Squares squares;
  status = co_await SealCopies(job, seal, squares);
  if (status.ok()) {
    v1::JobRecord next = RecordOfStep(job, seal, squares);
    Task record = AwaitRecord(SendRecord(job, next, ChangedBuffers(job.attempt)));
    CO_RETURN_IF_ERROR(co_await record);
    job.commit_cost = job.cluster.uptime() - began;
    Commit(job, std::move(next));
  } else {
    if (!absl::IsAborted(status)) job.Log(Severity::kError, std::string(status.message()));
    job.attempt.sealed = false;
    job.Void(status);
  }
  co_return status;
}

}  // namespace

absl::Status CheckAgreement(const char* holder, std::uint32_t first_index, const Finish& first,
                            std::uint32_t other_index, const Finish& other) {
  const auto differs = [&](const std::string& what, const std::string& a, const std::string& b) {
    return FailedPrecondition("the trainers disagree: ", what, " is ", a, " on ", holder, " ",
                              first_index, ", but ", b, " on ", holder, " ", other_index);
  };
  for (const auto& [name, order] : first.data_orders()) {
    const auto found = other.data_orders().find(name);
    if (found != other.data_orders().end() && found->second != order) {
      return differs(Quoted(name), Quoted(order), Quoted(found->second));
    }
  }
  if (first.settings().SerializeAsString() == other.settings().SerializeAsString()) {
    return absl::OkStatus();
  }
  const auto first_values = Flatten(first.settings());
  const auto other_values = Flatten(other.settings());
  const auto [a, b] = std::ranges::mismatch(first_values, other_values);
  if (a == first_values.end()) return absl::OkStatus();
  return differs(a->first, absl::StrFormat("%.15g", a->second),
                 absl::StrFormat("%.15g", b->second));
}

absl::Status AdmitFinish(Job& job, const Finish& finish) {
  const Finish::Settings& settings = finish.settings();
  RETURN_IF_ERROR(ValidateGroups(job.spec, settings.groups()));
  if (std::isnan(settings.max_grad_norm()) || settings.max_grad_norm() < 0) {
    return InvalidArgument("max_grad_norm is ", settings.max_grad_norm());
  }
  if (!std::isfinite(settings.loss_scale()) || settings.loss_scale() <= 0) {
    return InvalidArgument("the loss scale is ", settings.loss_scale());
  }
  RETURN_IF_ERROR(ValidateContribution(job, finish));
  if (job.attempt.next_slot > 0 && !finish.edits().empty()) {
    return InvalidArgument("an elastic slot cannot edit the gradients, which are not whole yet");
  }
  if (job.state.blank_tensors() > 0) {
    return FailedPrecondition("the job has been given a tensor, but no value for it");
  }
  // A manifest stores the state of every rank, but of only one slot of an elastic step.
  const std::size_t states = job.attempt.next_slot > 0 ? 1 : std::max(job.world_size, 1U);
  const std::size_t limit = std::min(kMaxTrainerStateBytes, kMaxAllTrainerStatesBytes / states);
  if (finish.trainer_state().size() > limit) {
    return InvalidArgument("the trainer's state has ", FormatBytes(finish.trainer_state().size()),
                           ", but the limit is ", FormatBytes(limit));
  }
  RETURN_IF_ERROR(ValidateBuffers(finish.changed_buffers()));
  ASSIGN_OR_RETURN(const std::uint64_t buffer_bytes,
                   CheckedBytesOf(job.state.buffers(), SizesOf(finish.changed_buffers())));
  const std::uint64_t state_bytes = job.attempt.trainer_state_bytes + finish.trainer_state().size();
  RETURN_IF_ERROR(job.Reserve(buffer_bytes + state_bytes));
  job.attempt.trainer_state_bytes = state_bytes;
  return absl::OkStatus();
}

void CommitIfComplete(Job& job) {
  if (job.attempt.queued || job.attempt.finished.empty()) return;
  if (job.attempt.finished.size() < job.world_size) return;
  if (const absl::Status agreed = CheckRanksAgree(job); !agreed.ok()) {
    return job.Void(agreed);
  }
  job.attempt.queued = true;
  job.operations.Enqueue({"stepping", SealAndCommit(job, job.view.stamp().attempt())});
}

Task CommitDrafts(Job& job) {
  const std::uint64_t attempt = job.view.stamp().attempt();
  v1::Command::Seal seal;
  seal.set_drafts_only(true);
  *seal.mutable_drafts() = SealFor(ContributionsTo(job.attempt), {}).drafts();
  if (seal.drafts().empty()) co_return absl::OkStatus();
  CO_RETURN_IF_ERROR(co_await WarnOfPatches(job, ChangesFrozen(job, seal)));
  if (job.view.stamp().attempt() != attempt) co_return absl::OkStatus();
  CO_RETURN_IF_ERROR(CheckNotDisplaced(job));
  Squares squares;
  absl::Status status = co_await SealCopies(job, seal, squares);
  if (status.ok()) {
    v1::JobRecord next = DraftRecord(job);
    AddVersion(job, seal, std::nullopt, next);
    next.clear_current_snapshots();
    next.set_unsaved_write(true);
    Task record = AwaitRecord(SendRecord(job, next));
    CO_RETURN_IF_ERROR(co_await record);
    job.view.set_unsaved_write(true);
    Adopt(job, next);
    for (auto& [rank, slot] : job.attempt.finished) slot.finish.clear_drafts();
    for (auto& [rank, each] : job.attempt.arrivals) each.meet.mutable_so_far()->clear_drafts();
  }
  job.attempt.sealed = false;
  status.Update(std::exchange(job.attempt.owed_void, {}));
  co_return status;
}

void ReplyWithOutcome(Job& job, const Request& request) {
  v1::CoordinatorMessage message;
  *message.mutable_outcome() = job.state.last();
  message.set_commit_seconds(job.commit_cost.count());
  job.Reply(request, std::move(message));
}

}  // namespace paramd::server
