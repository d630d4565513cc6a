#include "server/coordinator/pause.h"

#include <algorithm>

#include "server/coordinator/saving.h"

namespace paramd::server {
namespace {

constexpr Seconds kShortestWaitForStep{10};
// This leaves the rest of a supervisor's grace period for the snapshot.
constexpr Seconds kLongestWaitForStep{300};
constexpr double kStepsToWaitFor = 3;

template <typename Predicate>
bool AnyTrainerThatPauses(const Job& job, const Predicate& predicate) {
  return std::ranges::any_of(job.trainers, [&](const auto& entry) {
    const Trainer& trainer = entry.second;
    return trainer.attached && trainer.may_train && trainer.pauses && predicate(trainer);
  });
}

void SetPausing(Job& job, bool pausing) {
  const bool is_heeded = AnyTrainerThatPauses(job, [](const Trainer&) { return true; });
  job.view.set_pausing(pausing);
  if (is_heeded) job.Publish(/*wants_seen=*/pausing);
}

// Commits use the same queue, so while a step is under way this ends and queues itself again.
Task PauseAndPark(Job& job, Seconds deadline) {
  const auto is_late = [&] { return job.cluster.uptime() > deadline; };
  const auto has_not_seen = [&](const Trainer& trainer) { return job.AwaitsSeenOf(trainer); };
  const auto has_begun = [&](const Trainer& trainer) {
    return trainer.begun_attempt == job.view.stamp().attempt();
  };
  const auto may_park = [&] { return is_late() || !AnyTrainerThatPauses(job, has_begun); };

  SetPausing(job, true);
  co_await Until([&] { return is_late() || !AnyTrainerThatPauses(job, has_not_seen); });
  if (may_park()) {
    const absl::Status parked = co_await Park(job);
    SetPausing(job, false);
    co_return parked;
  }
  SetPausing(job, false);  // The step also needs the ranks that have not begun it.
  co_await Until([&] { return may_park() || job.operations.size() > 1; });
  // All ranks wait for the commit, so they hear of the pause before they can begin another step.
  if (job.attempt.queued) SetPausing(job, true);
  job.operations.Enqueue({"stopping", PauseAndPark(job, deadline)});
  co_return absl::OkStatus();
}

}  // namespace

void ParkBetweenSteps(Job& job) {
  Seconds wait = kShortestWaitForStep;
  for (const auto& [peer, trainer] : job.trainers) {
    wait = std::max(wait, Seconds(kStepsToWaitFor * trainer.status.slot_seconds()));
  }
  const Seconds deadline = job.cluster.uptime() + std::min(wait, kLongestWaitForStep);
  job.operations.Enqueue({"stopping", PauseAndPark(job, deadline)});
}

}  // namespace paramd::server
