#include "server/coordinator/steps.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/buffers.h"

namespace paramd::server {
namespace {

using Finish = v1::TrainerMessage::Finish;

// As in torch.nn.utils.clip_grad_norm_.
constexpr double kClipEpsilon = 1e-6;

absl::StatusOr<std::uint32_t> RankOf(const Job& job, PeerId peer) {
  const v1::TrainerStatus& status = job.trainers.at(peer).status;
  if (!status.has_rank()) return FailedPrecondition("this trainer has claimed no rank");
  return status.rank();
}

absl::Status ValidateFinish(const Job& job, const Finish& finish) {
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
  if (std::cmp_not_equal(finish.chunk_counts_size(), job.cluster.size())) {
    return InvalidArgument("there must be one chunk count for each of the ", job.cluster.size(),
                           " shards");
  }
  for (const TensorId tensor : finish.tensors()) {
    RETURN_IF_ERROR(PartDType(job.spec, tensor, v1::WEIGHT).status());
    if (!TensorOf(job.spec, tensor).trainable()) {
      return InvalidArgument(Quoted(TensorOf(job.spec, tensor).name()), " is frozen");
    }
  }
  if (finish.trainer_state().size() > kMaxTrainerStateBytes) {
    return InvalidArgument("the trainer's state has ", FormatBytes(finish.trainer_state().size()),
                           ", but the limit is ", FormatBytes(kMaxTrainerStateBytes));
  }
  return ValidateBufferChanges(job.state.buffers(), finish.changed_buffers());
}

// The settings by name, for finding and naming a difference.
std::vector<std::pair<std::string, double>> Flatten(const Finish::Settings& settings) {
  std::vector<std::pair<std::string, double>> values = {{"max_grad_norm", settings.max_grad_norm()},
                                                        {"the loss scale", settings.loss_scale()}};
  for (int i = 0; i < settings.groups_size(); ++i) {
    const v1::Group& group = settings.groups(i);
    const auto add = [&](const char* name, auto value) {
      values.emplace_back(absl::StrCat(name, " of group ", i), static_cast<double>(value));
    };
    add("lr", group.lr());
    add("weight_decay", group.weight_decay());
    add("beta1", group.beta1());
    add("beta2", group.beta2());
    add("eps", group.eps());
    add("decoupled_decay", group.decoupled_decay());
    add("momentum", group.momentum());
    add("nesterov", group.nesterov());
  }
  return values;
}

absl::Status CheckAgreement(const Attempt& attempt) {
  const auto first = Flatten(attempt.finished.at(0).finish.settings());
  for (const auto& [rank, slot] : attempt.finished) {
    const auto other = Flatten(slot.finish.settings());
    const auto [a, b] = std::ranges::mismatch(first, other);
    if (a != first.end()) {
      return FailedPrecondition(
          absl::StrFormat("the trainers disagree: %s is %.15g on rank 0, but %.15g on rank %d",
                          a->first, a->second, b->second, rank));
    }
  }
  return absl::OkStatus();
}

// The tensors that got a gradient from any slot, in order.
std::vector<TensorId> TensorsWithGradient(const Attempt& attempt) {
  std::set<TensorId> tensors;
  for (const auto& [rank, slot] : attempt.finished) {
    tensors.insert(slot.finish.tensors().begin(), slot.finish.tensors().end());
  }
  return {tensors.begin(), tensors.end()};
}

std::vector<v1::Command> SealCommands(const Job& job, const std::vector<TensorId>& tensors) {
  std::vector<v1::Command> commands(job.cluster.size(), job.NewCommand());
  for (int shard = 0; v1::Command & command : commands) {
    v1::Command::Seal& seal = *command.mutable_seal();
    seal.mutable_tensors()->Assign(tensors.begin(), tensors.end());
    for (const auto& [rank, slot] : job.attempt.finished) {
      seal.add_chunk_counts(slot.finish.chunk_counts(shard));
    }
    ++shard;
  }
  return commands;
}

// Moves the committed state past the attempt. Returns the update that the shards must apply,
// unless the step is skipped.
std::optional<v1::Command::Apply> Decide(v1::JobState& state, const Attempt& attempt,
                                         const std::vector<TensorId>& tensors, double sum_squares) {
  const Finish& first = attempt.finished.at(0).finish;
  const Finish::Settings& settings = first.settings();
  std::uint64_t items = 0;
  state.clear_trainer_states();
  for (const auto& [rank, slot] : attempt.finished) {
    items += slot.finish.items();
    state.add_trainer_states(slot.finish.trainer_state());
  }
  *state.mutable_groups() = settings.groups();
  ApplyBufferChanges(*state.mutable_buffers(), first.changed_buffers());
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

void ReplyWithOutcome(Job& job, const Request& request) {
  v1::CoordinatorMessage message;
  *message.mutable_outcome() = job.state.last();
  job.Reply(request, std::move(message));
}

void Commit(Job& job, const std::vector<TensorId>& tensors, double sum_squares) {
  const Attempt attempt = std::exchange(job.attempt, {});
  std::optional<v1::Command::Apply> apply = Decide(job.state, attempt, tensors, sum_squares);
  v1::Stamp& stamp = *job.view.mutable_stamp();
  job.committed_attempt = stamp.attempt();
  stamp.set_attempt(stamp.attempt() + 1);
  job.view.set_discards(0);
  job.current_snapshots.clear();
  job.last_change = {};
  for (auto& [peer, trainer] : job.trainers) {
    trainer.missed_step = trainer.attached && !trainer.status.has_rank();
  }
  if (apply) {
    // Trainers go on at once: their gathers of the new version wait on the shards, piece by piece.
    stamp.set_version(stamp.version() + 1);
    job.Publish();
    v1::Command command = job.NewCommand();
    *command.mutable_apply() = *std::move(apply);
    job.cluster.Tell(command);
  } else {
    job.Advance();
    job.Log(Severity::kWarning,
            absl::StrCat("skipped step ", job.state.step() - 1, ": the gradient norm is ",
                         job.state.last().grad_norm()));
  }
  job.cluster.effects().RecordStep(job.name, job.state.last());
  for (const auto& [rank, slot] : attempt.finished) ReplyWithOutcome(job, slot.request);
}

Task SealAndCommit(Job& job, std::uint64_t attempt) {
  if (job.view.stamp().attempt() != attempt) co_return absl::OkStatus();  // Voided while queued.
  job.attempt.sealed = true;
  const std::vector<TensorId> tensors = TensorsWithGradient(job.attempt);
  Answers answers;
  Task seal = job.cluster.AskEach(SealCommands(job, tensors), &answers);
  const absl::Status status = co_await seal;
  if (status.ok()) {
    double sum_squares = 0;
    for (const auto& answer : answers) sum_squares += answer.sum_squares();
    Commit(job, tensors, sum_squares);
  } else {
    job.Log(Severity::kError, std::string(status.message()));
    job.attempt.sealed = false;
    job.Void(status);
  }
  co_return status;
}

}  // namespace

absl::Status ClaimRank(Job& job, PeerId peer, const v1::TrainerMessage::Claim& claim) {
  Trainer& trainer = job.trainers.at(peer);
  if (!trainer.may_train) return FailedPrecondition("this trainer attached without an optimizer");
  if (trainer.status.has_rank()) {
    if (trainer.status.rank() == claim.rank()) return absl::OkStatus();
    return FailedPrecondition("this trainer already holds rank ", trainer.status.rank());
  }
  RETURN_IF_ERROR(ValidateRank(claim.rank(), claim.world_size()));
  for (const auto& [rank, holder] : job.claims) {
    if (claim.world_size() != job.world_size && rank != claim.rank()) {
      return FailedPrecondition("world_size is ", claim.world_size(), " here, but ", job.world_size,
                                " for rank ", rank, " (",
                                Quoted(job.trainers.at(holder).status.label()), ")");
    }
  }
  if (std::exchange(trainer.missed_step, false) || job.attempt.sealed) {
    return Aborted("job ", Quoted(job.name),
                   " took a step after this trainer attached; go on from the job's present step");
  }
  if (const auto earlier = job.claims.find(claim.rank()); earlier != job.claims.end()) {
    const PeerId replaced = earlier->second;
    ReleaseRank(job, replaced, /*may_have_scattered=*/true, "was replaced");
    job.Dismiss(replaced, FailedPrecondition("rank ", claim.rank(), " of job ", Quoted(job.name),
                                             " was taken over by ", Quoted(trainer.status.label()),
                                             "; each trainer needs a rank of its own"));
  }
  job.world_size = claim.world_size();
  job.claims[claim.rank()] = peer;
  trainer.status.set_rank(claim.rank());
  return absl::OkStatus();
}

absl::Status FinishSlot(Job& job, const Request& request, const Finish& finish) {
  ASSIGN_OR_RETURN(const std::uint32_t rank, RankOf(job, request.peer));
  RETURN_IF_ERROR(job.CheckUsable());
  const std::uint64_t attempt = job.view.stamp().attempt();
  if (job.committed_attempt != 0 && finish.attempt() == job.committed_attempt) {
    ReplyWithOutcome(job, request);
    return absl::OkStatus();
  }
  if (finish.attempt() != attempt) return Aborted(job.view.void_reason());
  RETURN_IF_ERROR(ValidateFinish(job, finish));

  if (job.attempt.finished.empty()) job.attempt.first_finish = job.cluster.now;
  const auto [slot, is_new] =
      job.attempt.finished.try_emplace(rank, Attempt::Slot{finish, request});
  if (!is_new) {
    job.Reply(std::exchange(slot->second.request, request),
              absl::CancelledError("the finish was repeated"));
  } else if (job.attempt.finished.size() == job.world_size) {
    if (const absl::Status agreed = CheckAgreement(job.attempt); !agreed.ok()) {
      job.Void(agreed);
    } else {
      job.Enqueue("stepping", SealAndCommit(job, attempt), [](const absl::Status&) {});
    }
  }
  return absl::OkStatus();
}

absl::Status DiscardAttempt(Job& job, PeerId peer, const v1::TrainerMessage::Discard& discard) {
  ASSIGN_OR_RETURN(const std::uint32_t rank, RankOf(job, peer));
  if (job.attempt.finished.contains(rank)) return FailedPrecondition("the slot is finished");
  if (discard.has_attempt() && discard.attempt() == job.view.stamp().attempt()) {
    job.Void(Aborted("rank ", rank, " had to give up its gradients"));
  } else if (discard.count() > job.view.discards()) {
    job.view.set_discards(discard.count());
    job.Void(Aborted("rank ", rank,
                     " dropped its gradients before the step, so every rank must drop its own"));
  }
  return absl::OkStatus();
}

void ReleaseRank(Job& job, PeerId peer, bool may_have_scattered, const char* how_it_left) {
  v1::TrainerStatus& status = job.trainers.at(peer).status;
  if (!status.has_rank()) return;
  const std::uint32_t rank = status.rank();
  status.clear_rank();
  job.claims.erase(rank);
  if (may_have_scattered || job.attempt.finished.contains(rank)) {
    const absl::Status cause =
        Aborted("rank ", rank, " (", Quoted(status.label()), ") ", how_it_left);
    job.Log(Severity::kWarning, std::string(cause.message()));
    job.Void(cause);
  }
  // Those who come next count their discards from zero.
  if (job.claims.empty() && job.view.discards() > 0) {
    job.view.set_discards(0);
    job.Publish(/*wants_seen=*/job.view.writing());
  }
}

}  // namespace paramd::server
