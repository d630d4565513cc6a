#include "server/coordinator/growing.h"

#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/loading.h"
#include "server/coordinator/saving.h"
#include "server/coordinator/snapshots.h"

namespace paramd::server {
namespace {

absl::StatusOr<v1::JobSpec> WantedSpec(const Job& job) {
  const v1::JobSpec& first = job.attempt.arrivals.begin()->second.meet.spec();
  for (const auto& [rank, arrival] : job.attempt.arrivals) {
    if (!arrival.meet.so_far().tensors().empty()) {
      return FailedPrecondition("rank ", rank, " has sent gradients, which growing would lose");
    }
    RETURN_IF_ERROR(ValidateSpec(arrival.meet.spec()));
    const std::string name = absl::StrCat("rank ", rank);
    absl::Status same = CompareSpecs(first, arrival.meet.spec(), name, Match::kAll);
    same.Update(CompareSpecs(arrival.meet.spec(), first, "rank 0", Match::kAll));
    RETURN_IF_ERROR(Annotate(same, "the trainers disagree on what to train from now on"));
  }
  v1::JobSpec grown = Grown(job.spec, first);
  RETURN_IF_ERROR(ValidateSpec(grown));
  RETURN_IF_ERROR(CompareSpecs(grown, first, "rank 0", Match::kAll));
  if (!WouldFitInsteadOf(job, grown)) {
    return ResourceExhausted("job ", Quoted(job.name),
                             " would not fit the shards if it trained those parameters too");
  }
  return grown;
}

}  // namespace

Task Grow(Job& job) {
  CO_RETURN_IF_ERROR(std::exchange(job.growth_failure, {}));
  const absl::StatusOr<v1::JobSpec> grown = WantedSpec(job);
  if (!grown.ok()) co_return grown.status();
  CO_RETURN_IF_ERROR(co_await SaveAndVerify(job));
  CO_RETURN_IF_ERROR(co_await AwaitArchive(job));
  const absl::Status reason = Unavailable("job ", Quoted(job.name), " grows, to train more");
  while (!job.trainers.empty()) job.Dismiss(job.trainers.begin()->first, reason);
  job.presence = Job::Presence::kOffline;
  CO_RETURN_IF_ERROR(co_await GiveUpMemory(job));
  const absl::Status loaded = co_await LoadHeadAs(job, *grown);
  if (loaded.ok()) co_return loaded;
  job.growth_failure = FailedPrecondition("the job could not grow: ", loaded.message());
  co_return co_await Revive(job);
}

}  // namespace paramd::server
