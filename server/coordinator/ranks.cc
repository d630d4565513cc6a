#include "server/coordinator/ranks.h"

#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/commit.h"
#include "server/coordinator/figures.h"
#include "server/coordinator/meetings.h"

namespace paramd::server {
namespace {

using Finish = v1::TrainerMessage::Finish;

absl::StatusOr<std::uint32_t> RankOf(const Job& job, PeerId peer) {
  const v1::TrainerStatus& status = job.trainers.at(peer).status;
  if (!status.has_rank()) return FailedPrecondition("this trainer has claimed no rank");
  return status.rank();
}

absl::Status TakenOver(const Job& job, std::uint32_t rank, const Trainer& holder) {
  return AlreadyExists("rank ", rank, " of job ", Quoted(job.name), " was taken over by ",
                       Quoted(holder.status.label()), "; each trainer needs a rank of its own");
}

absl::Status CheckRankIsOpen(const Job& job, const Trainer& trainer,
                             const v1::TrainerMessage::Claim& claim) {
  for (const auto& [peer, other] : job.trainers) {
    if (!other.elastic) continue;
    return AlreadyExists("job ", Quoted(job.name), " is being trained in slots, by ",
                         Quoted(other.status.label()), "; compute gradients inside job.slots()");
  }
  for (const auto& [rank, peer] : job.claims) {
    const Trainer& holder = job.trainers.at(peer);
    if (rank == claim.rank()) {
      if (trainer.rejoined) return TakenOver(job, rank, holder);
    } else if (claim.world_size() != job.world_size) {
      return FailedPrecondition("world_size is ", claim.world_size(), " here, but ", job.world_size,
                                " for rank ", rank, " (", Quoted(holder.status.label()), ")");
    }
  }
  return absl::OkStatus();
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
  RETURN_IF_ERROR(CheckRankIsOpen(job, trainer, claim));
  const bool elastic_step_commits = job.attempt.queued && job.attempt.next_slot > 0;
  if (std::exchange(trainer.missed_step, false) || job.attempt.sealed || elastic_step_commits) {
    return Aborted("job ", Quoted(job.name),
                   " took a step after this trainer attached; go on from the job's present step");
  }
  if (const auto earlier = job.claims.find(claim.rank()); earlier != job.claims.end()) {
    const PeerId replaced = earlier->second;
    job.Fence(replaced, TakenOver(job, claim.rank(), trainer));
    ReleaseRank(job, replaced, /*may_have_scattered=*/true, "was replaced");
    job.Remove(replaced);
  }
  job.world_size = claim.world_size();
  job.claims[claim.rank()] = peer;
  trainer.status.set_rank(claim.rank());
  trainer.slot_began_at = job.cluster.uptime();
  return absl::OkStatus();
}

absl::Status FinishRank(Job& job, const Request& request, const Finish& finish) {
  ASSIGN_OR_RETURN(const std::uint32_t rank, RankOf(job, request.peer));
  RETURN_IF_ERROR(job.CheckUsable());
  const v1::Stamp& stamp = job.view.stamp();
  const v1::CommitId& last = job.state.commit();
  if (last.job_id() == stamp.job_id() && last.attempt() == finish.attempt()) {
    ReplyWithOutcome(job, request);
    return absl::OkStatus();
  }
  if (finish.attempt() != stamp.attempt()) return Aborted(job.view.void_reason());
  RETURN_IF_ERROR(AdmitFinish(job, finish));
  Withdraw(job, rank);

  if (!job.attempt.waiting_since) job.attempt.waiting_since = job.cluster.now();
  std::optional<Request>& waiting =
      job.attempt.finished.try_emplace(rank, Attempt::Slot{finish}).first->second.request;
  if (waiting) job.Reply(*waiting, absl::CancelledError("the finish was repeated"));
  waiting = request;
  NoteFigures(job, request.peer, finish.figures());
  CommitIfComplete(job);
  return absl::OkStatus();
}

absl::Status MeetRanks(Job& job, const Request& request, const v1::TrainerMessage::Meet& meet) {
  ASSIGN_OR_RETURN(const std::uint32_t rank, RankOf(job, request.peer));
  return Arrive(job, request, rank, meet);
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
  if (may_have_scattered || job.attempt.IsPresent(rank)) {
    const absl::Status cause =
        Aborted("rank ", rank, " (", Quoted(status.label()), ") ", how_it_left);
    job.Log(Severity::kWarning, std::string(cause.message()));
    job.Void(cause);
  }
  // The next trainers will count their discards from zero.
  if (job.claims.empty() && job.view.discards() > 0) {
    job.view.set_discards(0);
    job.Publish(/*wants_seen=*/job.view.writing());
  }
}

}  // namespace paramd::server
