#include "server/coordinator/slots.h"

#include <algorithm>

#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/commit.h"
#include "server/coordinator/figures.h"
#include "server/coordinator/ranks.h"

namespace paramd::server {
namespace {

// A trainer whose slot is void may still be computing on the shards' weights, so the commit waits
// for it too. It began before its replacement did, and so is rarely the last to finish.
void CommitUnlessLeased(Job& job) {
  if (job.attempt.finished.size() < job.world_size) return;
  const bool leased = std::ranges::any_of(job.trainers, [](const auto& entry) {
    return entry.second.elastic && entry.second.elastic->slot;
  });
  if (!leased) CommitIfComplete(job);
}

std::optional<std::uint32_t> NextFreeSlot(Job& job, const v1::TrainerMessage::TakeSlot& terms) {
  Attempt& attempt = job.attempt;
  if (attempt.next_slot == 0) {
    job.world_size = terms.per_step();
    attempt.seed = terms.seed();
    attempt.waiting_since = job.cluster.now();
  }
  if (!attempt.returned.empty()) return attempt.returned.extract(attempt.returned.begin()).value();
  if (attempt.next_slot == job.world_size) return std::nullopt;
  return attempt.next_slot++;
}

bool WantsSlots(const Job& job, const Trainer& trainer) {
  return trainer.elastic && job.state.step() < trainer.elastic->terms.until_step();
}

absl::Status CheckSameTerms(const Job& job, PeerId peer,
                            const v1::TrainerMessage::TakeSlot& terms) {
  // A trainer with no steps left to take may be passing through an earlier phase of its script.
  if (job.state.step() >= terms.until_step()) return absl::OkStatus();
  for (const auto& [other_peer, other] : job.trainers) {
    if (other_peer == peer || !WantsSlots(job, other)) continue;
    const v1::TrainerMessage::TakeSlot& theirs = other.elastic->terms;
    const auto differs = [&](const char* what, const auto& here, const auto& there) {
      return FailedPrecondition(what, " is ", here, " here, but ", there, " for ",
                                Quoted(other.status.label()), "; all trainers must give the same");
    };
    if (theirs.per_step() != terms.per_step()) {
      return differs("per_step", terms.per_step(), theirs.per_step());
    }
    if (theirs.seed() != terms.seed()) {
      return differs("seed", Printable(terms.seed()), Printable(theirs.seed()));
    }
    break;  // The other trainers agree with each other, so one comparison is enough.
  }
  return absl::OkStatus();
}

// Gives the trainers that are present priority for the rest of the step. Otherwise a trainer that
// keeps failing and restarting could prevent them from ever finishing it.
void CountLoss(Job& job, const absl::Status& cause) {
  job.last_loss = std::string(cause.message());
  job.Log(Severity::kWarning, job.last_loss);
  ++job.losses;
  job.voids_in_a_row = 0;
  for (auto& [peer, trainer] : job.trainers) {
    if (trainer.elastic) ++trainer.elastic->losses_outlived;
  }
}

int MostLossesOutlived(const Job& job) {
  int most = 0;
  if (job.losses == 0) return most;
  for (const auto& [peer, trainer] : job.trainers) {
    if (WantsSlots(job, trainer)) most = std::max(most, trainer.elastic->losses_outlived);
  }
  return most;
}

// Voids the attempt, after `peer` has disagreed with the finished slots. The side with the trainer
// that attached first goes on, and the other is refused.
void RefuseDissenters(Job& job, PeerId peer, const absl::Status& disagreement) {
  std::set<PeerId> refused;
  for (const auto& [index, slot] : job.attempt.finished) refused.insert(slot.holder);
  if (*refused.begin() <= peer) refused = {peer};
  job.Void(Aborted(disagreement.message()));
  CountLoss(job, disagreement);
  for (const PeerId each : refused) {
    const auto found = job.trainers.find(each);
    if (found != job.trainers.end() && found->second.elastic) {
      found->second.elastic->failure = disagreement;
    }
  }
}

// Takes back the unfinished slot of a trainer that has left.
void ReturnSlot(Job& job, const Trainer& trainer, std::uint32_t index, Scattered scattered,
                const char* how_it_left) {
  Attempt& attempt = job.attempt;
  attempt.returned.insert(index);
  if (scattered == Scattered::kNothing) return;
  const absl::Status cause = Aborted("the holder of slot ", index, " (",
                                     Quoted(trainer.status.label()), ") ", how_it_left);
  const std::uint32_t extra_number = job.world_size + attempt.extra_numbers;
  if (scattered == Scattered::kUnknown && !trainer.heartbeat.in_mid_step() &&
      extra_number < kMaxSlots) {
    attempt.scatter_as[index] = extra_number;
    ++attempt.extra_numbers;
  } else {
    job.Void(cause);
  }
  CountLoss(job, cause);
}

// Replies to a waiting TakeSlot. Returns false if the trainer must go on waiting.
bool Answer(Job& job, Trainer& trainer, Elastic& elastic, const Request& request,
            int most_losses_outlived) {
  absl::Status refusal = std::exchange(elastic.failure, {});
  refusal.Update(job.CheckUsable());
  if (!refusal.ok()) {
    job.Reply(request, refusal);
    return true;
  }
  v1::CoordinatorMessage message;
  *message.mutable_slot_grant()->mutable_stamp() = job.view.stamp();
  if (job.state.step() < elastic.terms.until_step()) {
    if (!job.claims.empty() || elastic.losses_outlived < most_losses_outlived) return false;
    const std::optional<std::uint32_t> index = NextFreeSlot(job, elastic.terms);
    if (!index) return false;
    elastic.slot = {job.view.stamp().attempt(), *index};
    trainer.progressed_at = trainer.slot_began_at = job.cluster.uptime();
    trainer.heartbeat.clear_in_mid_step();  // The flag was about an earlier slot.
    message.mutable_slot_grant()->set_index(*index);
    message.set_commit_seconds(job.commit_cost.count());
    if (const auto moved = job.attempt.scatter_as.find(*index);
        moved != job.attempt.scatter_as.end()) {
      message.mutable_slot_grant()->set_scatter_as(moved->second);
    }
  }
  job.Reply(request, std::move(message));
  return true;
}

// Ends a loop that can never finish, as when one batch crashes whoever takes it. A trainer that has
// outlived all of the losses goes on, since the fault probably lies with the others.
void GiveUpIfFutile(Job& job) {
  const bool keeps_losing = job.losses >= kMaxVoidsInARow;
  if (!keeps_losing && job.voids_in_a_row < kMaxVoidsInARow) return;
  const absl::Status failure =
      FailedPrecondition("giving up after ", std::max(job.losses, job.voids_in_a_row),
                         " void attempts in a row; in the last, ",
                         keeps_losing ? job.last_loss : job.view.void_reason());
  job.Log(Severity::kError, std::string(failure.message()));
  for (auto& [peer, trainer] : job.trainers) {
    if (!trainer.elastic) continue;
    const int outlived = std::exchange(trainer.elastic->losses_outlived, 0);
    if (!keeps_losing || outlived < job.losses) trainer.elastic->failure = failure;
  }
  job.voids_in_a_row = job.losses = 0;
}

}  // namespace

absl::Status TakeSlot(Job& job, const Request& request, const v1::TrainerMessage::TakeSlot& terms) {
  Trainer& trainer = job.trainers.at(request.peer);
  if (!trainer.may_train) return FailedPrecondition("this trainer attached without an optimizer");
  if (terms.per_step() == 0 || terms.per_step() > kMaxSlots) {
    return InvalidArgument("per_step is ", terms.per_step(), ", but must be 1 to ", kMaxSlots);
  }
  if (trainer.elastic && (trainer.elastic->slot || trainer.elastic->waiting)) {
    return FailedPrecondition("this trainer has not finished its last slot");
  }
  RETURN_IF_ERROR(CheckSameTerms(job, request.peer, terms));
  ReleaseRank(job, request.peer, /*may_have_scattered=*/false, "turned to slots");
  // The trainers that began the step have left it, but one with no steps to take may still be here.
  const bool is_begun = job.attempt.next_slot > 0 && !job.attempt.queued;
  if (is_begun && job.state.step() < terms.until_step() &&
      (job.world_size != terms.per_step() || job.attempt.seed != terms.seed())) {
    job.Void(Aborted("it was begun with another per_step or seed"));
  }
  Elastic& elastic = trainer.elastic ? *trainer.elastic : trainer.elastic.emplace();
  elastic.terms = terms;
  elastic.waiting = request;
  job.slot_queue.push_back(request.peer);
  return absl::OkStatus();
}

absl::Status FinishSlot(Job& job, PeerId peer, const v1::TrainerMessage::Finish& finish) {
  std::optional<Elastic>& elastic = job.trainers.at(peer).elastic;
  if (!elastic || !elastic->slot) return FailedPrecondition("this trainer holds no slot");
  const Elastic::Slot slot = *elastic->slot;
  if (slot.attempt == job.view.stamp().attempt()) {
    if (finish.attempt() != slot.attempt) return InvalidArgument("the slot has another attempt");
    RETURN_IF_ERROR(AdmitFinish(job, finish));
    absl::Status agreed;
    if (!job.attempt.finished.empty()) {
      const auto& [index, earlier] = *job.attempt.finished.begin();
      agreed = CheckAgreement("slot", index, earlier.finish, slot.index, finish);
    }
    if (agreed.ok()) {
      job.attempt.finished[slot.index] = {.finish = finish, .holder = peer};
      NoteFigures(job, peer, finish.figures());
    } else {
      RefuseDissenters(job, peer, agreed);
    }
  }
  const bool is_void = slot.attempt != job.view.stamp().attempt();
  elastic->slot.reset();
  absl::Status status = is_void ? Aborted(job.view.void_reason()) : absl::OkStatus();
  CommitUnlessLeased(job);
  return status;
}

void LeaveSlots(Job& job, PeerId peer, Scattered scattered, const char* how_it_left) {
  Trainer& trainer = job.trainers.at(peer);
  const std::optional<Elastic> elastic = std::exchange(trainer.elastic, std::nullopt);
  if (!elastic) return;
  trainer.missed_step = false;
  std::erase(job.slot_queue, peer);
  if (elastic->waiting) job.Reply(*elastic->waiting, absl::CancelledError("it left the slots"));
  if (elastic->slot && elastic->slot->attempt == job.view.stamp().attempt()) {
    ReturnSlot(job, trainer, elastic->slot->index, scattered, how_it_left);
  }
  if (job.attempt.next_slot == 0) return;
  CommitUnlessLeased(job);
  // The next trainer may run another script, and must not inherit half a step.
  const bool deserted = std::ranges::none_of(
      job.trainers, [](const auto& entry) { return entry.second.elastic.has_value(); });
  if (deserted && !job.attempt.queued && job.attempt.next_slot > 0) {
    job.Void(Aborted("its last trainer left"));
  }
}

void HandOutSlots(Job& job) {
  if (job.slot_queue.empty() || (!job.operations.idle() && job.holds.empty())) return;
  GiveUpIfFutile(job);
  const int most_losses_outlived = MostLossesOutlived(job);
  for (const PeerId peer : std::exchange(job.slot_queue, {})) {
    Trainer& trainer = job.trainers.at(peer);
    std::optional<Elastic>& elastic = trainer.elastic;
    if (!elastic || !elastic->waiting) continue;
    if (Answer(job, trainer, *elastic, *elastic->waiting, most_losses_outlived)) {
      elastic->waiting.reset();
    } else {
      job.slot_queue.push_back(peer);
    }
  }
}

}  // namespace paramd::server
