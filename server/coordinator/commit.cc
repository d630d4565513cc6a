#include "server/coordinator/commit.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/buffers.h"
#include "server/coordinator/recording.h"
#include "server/coordinator/saving.h"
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

absl::Status CheckRanksAgree(const Attempt& attempt) {
  if (attempt.next_slot > 0) return absl::OkStatus();  // Elastic slots are compared as they finish.
  const Finish& first = attempt.finished.at(0).finish;
  for (const auto& [rank, slot] : attempt.finished) {
    RETURN_IF_ERROR(CheckAgreement("rank", 0, first, rank, slot.finish));
  }
  return absl::OkStatus();
}

// The tensors that got a gradient from any slot, in order.
std::vector<TensorId> TensorsWithGradient(const Job& job) {
  std::vector<bool> has_gradient(job.spec.tensors_size());
  for (const auto& [rank, slot] : job.attempt.finished) {
    for (const TensorId tensor : slot.finish.tensors()) has_gradient[tensor] = true;
  }
  std::vector<TensorId> tensors;
  for (TensorId tensor = 0; tensor < has_gradient.size(); ++tensor) {
    if (has_gradient[tensor]) tensors.push_back(tensor);
  }
  return tensors;
}

// Adds to `seal` what each primary must have received.
Orders SealOrders(const Job& job, const v1::Command& seal) {
  Orders orders = job.copies.ToPrimaries(seal);
  for (int shard = 0; auto& [member, command] : orders) {
    auto& counts = *command.mutable_seal()->mutable_chunk_counts();
    counts.Resize(static_cast<int>(job.attempt.finished.size() + job.attempt.extra_numbers), 0);
    for (const auto& [index, slot] : job.attempt.finished) {
      const auto moved = job.attempt.scatter_as.find(index);
      const std::uint32_t number = moved == job.attempt.scatter_as.end() ? index : moved->second;
      counts[static_cast<int>(number)] = slot.finish.chunk_counts(shard);
    }
    ++shard;
  }
  return orders;
}

// Moves the state, except for its buffers, past the attempt. Returns the update that the shards
// must apply, unless the step is skipped.
std::optional<v1::Command::Apply> Decide(v1::JobState& state, const Attempt& attempt,
                                         const std::vector<TensorId>& tensors, double sum_squares) {
  const Finish::Settings& settings = attempt.finished.at(0).finish.settings();
  std::uint64_t items = 0;
  state.clear_trainer_states();
  state.clear_after_step();
  for (const auto& [rank, slot] : attempt.finished) {
    items += slot.finish.items();
    if (rank == 0 || slot.request) state.add_trainer_states(slot.finish.trainer_state());
  }
  *state.mutable_groups() = settings.groups();
  state.set_step(state.step() + 1);

  // With no items at all, such as when every label is ignored, the sum is used as it is.
  double scale =
      1 / (static_cast<double>(std::max<std::uint64_t>(items, 1)) * settings.loss_scale());
  const double norm = std::sqrt(sum_squares) * scale;
  v1::StepOutcome& outcome = *state.mutable_last();
  outcome.set_step(state.step());
  outcome.set_grad_norm(norm);
  outcome.set_skipped(!std::isfinite(norm));
  outcome.set_items(items);
  if (outcome.skipped()) return std::nullopt;

  if (settings.max_grad_norm() > 0) {
    scale *= std::min(1.0, settings.max_grad_norm() / (norm + kClipEpsilon));
  }
  v1::Command::Apply apply;
  *apply.mutable_groups() = settings.groups();
  apply.set_gradient_scale(scale);
  for (const TensorId tensor : tensors) {
    apply.add_tensor_steps(++(*state.mutable_tensor_steps())[static_cast<int>(tensor)]);
  }
  return apply;
}

const ModelBuffers& ChangedBuffers(const Attempt& attempt) {
  return attempt.finished.at(0).finish.changed_buffers();
}

// Returns the record of the job as the sealed attempt leaves it. The job itself does not change.
v1::JobRecord DraftStep(Job& job, const std::vector<TensorId>& tensors, double sum_squares) {
  v1::JobRecord next = DraftRecord(job);
  v1::JobState& state = *next.mutable_state();
  v1::Stamp& stamp = *next.mutable_stamp();
  std::optional<v1::Command::Apply> apply = Decide(state, job.attempt, tensors, sum_squares);
  state.mutable_commit()->set_job_id(stamp.job_id());
  state.mutable_commit()->set_attempt(stamp.attempt());
  stamp.set_step(state.step());
  stamp.set_attempt(stamp.attempt() + 1);
  if (apply) {
    stamp.set_version(job.NextVersion());
    *next.mutable_update()->mutable_stamp() = stamp;
    *next.mutable_update()->mutable_apply() = *std::move(apply);
  }
  if (!ChangedBuffers(job.attempt).empty()) next.set_buffers_step(state.step());
  next.clear_current_snapshots();
  return next;
}

// Announces a step that has been recorded.
void Commit(Job& job, v1::JobRecord next) {
  const Attempt attempt = std::exchange(job.attempt, {});
  next.mutable_state()->mutable_buffers()->Swap(job.state.mutable_buffers());
  job.state = std::move(*next.mutable_state());
  ApplyBufferChanges(*job.state.mutable_buffers(), ChangedBuffers(attempt));
  *job.view.mutable_stamp() = next.stamp();
  job.view.set_buffers_step(next.buffers_step());
  const bool is_skipped = job.state.last().skipped();
  job.voids_in_a_row = job.losses = 0;
  job.tally.CountStep(is_skipped);
  ++job.changes;
  job.view.set_discards(0);
  job.current_snapshots.clear();
  job.last_change = {};
  for (auto& [peer, trainer] : job.trainers) {
    trainer.missed_step = trainer.attached && !trainer.status.has_rank();
    trainer.slot_began_at = job.cluster.uptime();
    if (trainer.elastic) trainer.elastic->losses_outlived = 0;
  }
  if (!is_skipped) {
    // Trainers go on at once: their gathers of the new version wait on the shards, piece by piece.
    job.Publish();
    job.cluster.Tell(job.copies.ToAll(next.update()));
    job.version_gap = 0;
    job.last_update = std::move(*next.mutable_update());
  } else {
    job.Advance();
    job.Log(Severity::kWarning,
            absl::StrCat("skipped step ", job.state.step(), ": the gradient norm is ",
                         job.state.last().grad_norm()));
  }
  job.cluster.effects().CatalogStep(job.name, job.state.last());
  for (const auto& [rank, slot] : attempt.finished) {
    if (slot.request) ReplyWithOutcome(job, *slot.request);
  }
}

Task SealAndCommit(Job& job, std::uint64_t attempt) {
  if (job.state.step() == job.state.first_step() && job.view.unsaved_write()) {
    // A write before the first step holds the real initial weights, so it is saved first. A failure
    // shows in the job's status and in `unsaved_write`.
    (co_await SaveAutomatically(job)).IgnoreError();
  }
  // The attempt may have become void while its commit was queued, or the job may be gone.
  if (job.view.stamp().attempt() != attempt || !job.attempt.queued) co_return absl::OkStatus();
  if (job.cluster.displaced) {
    job.Void(FailedPrecondition("another cluster has taken over the snapshot directory"));
    co_return absl::OkStatus();
  }
  job.attempt.sealed = true;
  const std::vector<TensorId> tensors = TensorsWithGradient(job);
  v1::Command command = job.NewCommand();
  command.mutable_seal()->mutable_tensors()->Assign(tensors.begin(), tensors.end());
  Answers answers;
  Task seal = job.cluster.Ask(job.name, SealOrders(job, command), &answers);
  const absl::Status status = co_await seal;
  if (status.ok()) {
    job.copies.NoteLasting(answers);
    double sum_squares = 0;
    for (const auto& answer : answers) sum_squares += answer.sum_squares();
    Task standbys = SealStandbys(job, std::move(command), std::move(answers));
    CO_RETURN_IF_ERROR(co_await standbys);
    v1::JobRecord next = DraftStep(job, tensors, sum_squares);
    Task record = AwaitRecord(SendRecord(job, next, ChangedBuffers(job.attempt)));
    CO_RETURN_IF_ERROR(co_await record);
    Commit(job, std::move(next));
  } else if (absl::IsDataLoss(status) && job.attempt.extra_numbers > 0) {
    job.attempt.sealed = false;
    job.Void(Aborted("a trainer that was lost had sent gradients"));
  } else {
    job.Log(Severity::kError, std::string(status.message()));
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
  if (finish.items() > kMaxSlotItems) {
    return InvalidArgument("a slot has at most ", kMaxSlotItems, " items, not ", finish.items());
  }
  if (std::cmp_not_equal(finish.chunk_counts_size(), job.cluster.size)) {
    return InvalidArgument("there must be one chunk count for each of the ", job.cluster.size,
                           " shards");
  }
  for (const TensorId tensor : finish.tensors()) {
    RETURN_IF_ERROR(PartDType(job.spec, tensor, v1::WEIGHT).status());
    if (!TensorOf(job.spec, tensor).trainable()) {
      return InvalidArgument(Quoted(TensorOf(job.spec, tensor).name()), " is frozen");
    }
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
  if (const absl::Status agreed = CheckRanksAgree(job.attempt); !agreed.ok()) {
    return job.Void(agreed);
  }
  job.attempt.queued = true;
  job.operations.Enqueue({"stepping", SealAndCommit(job, job.view.stamp().attempt())});
}

void ReplyWithOutcome(Job& job, const Request& request) {
  v1::CoordinatorMessage message;
  *message.mutable_outcome() = job.state.last();
  job.Reply(request, std::move(message));
}

}  // namespace paramd::server
