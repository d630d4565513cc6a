#include "server/coordinator/slots.h"

#include <algorithm>

#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/commit.h"
#include "server/coordinator/ranks.h"

namespace paramd::server {
namespace {

// The holder of a void slot may still be computing on the shards' weights, so it holds the step
// too. It started before those who replace it, and so is rarely the last.
void CommitUnlessHeld(Job& job) {
  if (job.attempt.finished.size() < job.world_size) return;
  const bool held = std::ranges::any_of(job.trainers, [](const auto& entry) {
    return entry.second.elastic && entry.second.elastic->slot;
  });
  if (!held) CommitIfComplete(job);
}

std::optional<std::uint32_t> NextFreeSlot(Job& job, std::uint32_t per_step) {
  Attempt& attempt = job.attempt;
  if (attempt.next_slot == 0) {
    job.world_size = per_step;
    attempt.waiting_since = job.cluster.now();
  }
  if (!attempt.returned.empty()) return attempt.returned.extract(attempt.returned.begin()).value();
  if (attempt.next_slot == job.world_size) return std::nullopt;
  return attempt.next_slot++;
}

// False if the trainer must go on waiting.
bool Answer(Job& job, Trainer& trainer, Elastic& elastic, const Request& request) {
  absl::Status refusal = std::exchange(elastic.failure, {});
  refusal.Update(job.CheckUsable());
  if (!refusal.ok()) {
    job.Reply(request, refusal);
    return true;
  }
  v1::CoordinatorMessage message;
  *message.mutable_slot_grant()->mutable_stamp() = job.view.stamp();
  if (job.state.step() < elastic.terms.until_step()) {
    if (!job.claims.empty()) return false;
    const std::optional<std::uint32_t> index = NextFreeSlot(job, elastic.terms.per_step());
    if (!index) return false;
    elastic.slot = {job.view.stamp().attempt(), *index};
    trainer.progressed_at = trainer.slot_began_at = job.cluster.uptime();
    message.mutable_slot_grant()->set_index(*index);
  }
  job.Reply(request, std::move(message));
  return true;
}

// Ends a loop that can never finish, as when one batch crashes whoever takes it.
void GiveUpIfFutile(Job& job) {
  if (job.voids_in_a_row < kMaxVoidsInARow) return;
  const absl::Status failure =
      FailedPrecondition("giving up after ", std::exchange(job.voids_in_a_row, 0),
                         " void attempts in a row; in the last, ", job.view.void_reason());
  job.Log(Severity::kError, std::string(failure.message()));
  for (auto& [peer, trainer] : job.trainers) {
    if (trainer.elastic) trainer.elastic->failure = failure;
  }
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
  for (const auto& [peer, other] : job.trainers) {
    if (!other.elastic) continue;
    if (other.elastic->terms.per_step() == terms.per_step()) break;  // They all agree.
    return FailedPrecondition("per_step is ", terms.per_step(), " here, but ",
                              other.elastic->terms.per_step(), " for ",
                              Quoted(other.status.label()));
  }
  ReleaseRank(job, request.peer, /*may_have_scattered=*/false, "turned to slots");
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
  const bool is_void = slot.attempt != job.view.stamp().attempt();
  if (!is_void) {
    if (finish.attempt() != slot.attempt) return InvalidArgument("the slot has another attempt");
    RETURN_IF_ERROR(ValidateFinish(job, finish));
    job.attempt.finished[slot.index] = {finish};
    job.TimeSlot(peer);
  }
  elastic->slot.reset();
  absl::Status status = is_void ? Aborted(job.view.void_reason()) : absl::OkStatus();
  CommitUnlessHeld(job);
  return status;
}

void LeaveSlots(Job& job, PeerId peer, bool may_have_scattered, const char* how_it_left) {
  Trainer& trainer = job.trainers.at(peer);
  const std::optional<Elastic> elastic = std::exchange(trainer.elastic, std::nullopt);
  if (!elastic) return;
  trainer.missed_step = false;
  std::erase(job.slot_queue, peer);
  if (elastic->waiting) job.Reply(*elastic->waiting, absl::CancelledError("it left the slots"));
  if (elastic->slot && elastic->slot->attempt == job.view.stamp().attempt()) {
    job.attempt.returned.insert(elastic->slot->index);
    if (may_have_scattered) {
      const absl::Status cause = Aborted("the holder of slot ", elastic->slot->index, " (",
                                         Quoted(trainer.status.label()), ") ", how_it_left);
      job.Log(Severity::kWarning, std::string(cause.message()));
      job.Void(cause);
    }
  }
  if (job.attempt.next_slot == 0) return;
  CommitUnlessHeld(job);
  // Whoever comes next may run another program, and must not inherit half a step.
  const bool deserted = std::ranges::none_of(
      job.trainers, [](const auto& entry) { return entry.second.elastic.has_value(); });
  if (deserted && !job.attempt.queued && job.attempt.next_slot > 0) {
    job.Void(Aborted("its last trainer left"));
  }
}

void HandOutSlots(Job& job) {
  if (job.slot_queue.empty() || !job.operations.idle()) return;
  GiveUpIfFutile(job);
  for (const PeerId peer : std::exchange(job.slot_queue, {})) {
    Trainer& trainer = job.trainers.at(peer);
    std::optional<Elastic>& elastic = trainer.elastic;
    if (!elastic || !elastic->waiting) continue;
    if (Answer(job, trainer, *elastic, *elastic->waiting)) {
      elastic->waiting.reset();
    } else {
      job.slot_queue.push_back(peer);
    }
  }
}

}  // namespace paramd::server
