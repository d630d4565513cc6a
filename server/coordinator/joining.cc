#include "server/coordinator/joining.h"

#include <algorithm>
#include <utility>

#include "core/spec.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::server {

bool MayCreate(const v1::TrainerMessage::Attach& attach) {
  if (!attach.has_spec() || attach.rejoin() || attach.read_only()) return false;
  return !attach.resume() || attach.spec().optimizer() != v1::NO_OPTIMIZER;
}

absl::Status CheckMayJoin(const Job& job, const v1::TrainerMessage::Attach& attach) {
  RETURN_IF_ERROR(job.CheckLoaded());
  if (attach.has_lasting_id() && attach.lasting_id() != job.state.lasting_id()) {
    return NotFound("job ", Quoted(job.name),
                    " was deleted, and the job that has its name now is another one");
  }
  if (!attach.resume() && job.state.step() != job.state.first_step()) {
    return AlreadyExists("job ", Quoted(job.name), " is already at step ", job.state.step(),
                         "; pass resume=True to go on with it, or choose another name");
  }
  if (!attach.has_spec()) return absl::OkStatus();
  const bool reads_only = attach.spec().optimizer() == v1::NO_OPTIMIZER;
  // Without `resume`, the reader's own values may have to be compared with the job's.
  const Match of_reader = attach.resume() ? Match::kShapes : Match::kWeights;
  RETURN_IF_ERROR(Annotate(
      CompareSpecs(job.spec, attach.spec(), "this trainer", reads_only ? of_reader : Match::kAll),
      "job " + Quoted(job.name) + " exists and differs; delete it or choose another name"));
  if (!attach.resume() && attach.first_step() != job.state.first_step()) {
    return AlreadyExists("job ", Quoted(job.name), " exists, and was created at step ",
                         job.state.first_step(), ", not ", attach.first_step(),
                         "; pass resume=True to go on with it, or choose another name");
  }
  return absl::OkStatus();
}

void AwaitOtherRanks(Job& job, const v1::TrainerMessage::Attach& attach) {
  job.awaited_ranks.assign(attach.world_size(), true);
  if (attach.world_size() > 0) job.awaited_ranks[attach.rank()] = false;
}

JoinBasis NoteArrival(Job& job, const v1::TrainerMessage::Attach& attach) {
  const bool is_late_rank = attach.world_size() > 0 &&
                            attach.world_size() == job.awaited_ranks.size() &&
                            job.awaited_ranks[attach.rank()];
  if (is_late_rank) job.awaited_ranks[attach.rank()] = false;
  const auto uses_job = [](const auto& entry) { return entry.second.uses_job; };
  if (attach.resume() || !attach.has_spec() || std::ranges::any_of(job.trainers, uses_job)) {
    return JoinBasis::kUser;
  }
  return is_late_rank ? JoinBasis::kLateRank : JoinBasis::kNone;
}

}  // namespace paramd::server
