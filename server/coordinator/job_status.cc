#include "server/coordinator/job_status.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/job_files.h"
#include "core/text.h"
#include "server/coordinator/saving.h"
#include "server/coordinator/snapshots.h"
#include "server/coordinator/survival.h"

namespace paramd::server {
namespace {

std::string Since(const Job& job, std::optional<Time> start) {
  const Time now = job.cluster.now();
  return absl::StrFormat("%.0f s", Seconds(now - start.value_or(now)).count());
}

std::string Abridged(std::vector<std::string> names) {
  constexpr std::size_t kMostNamed = 8;
  if (names.size() > kMostNamed) {
    const std::size_t more = names.size() - kMostNamed;
    names.resize(kMostNamed);
    names.push_back(absl::StrCat("and ", more, " more"));
  }
  return absl::StrJoin(names, ", ");
}

std::string DescribeOperation(const Job& job, const OperationQueue::Operation& operation) {
  std::vector<std::string> awaited;
  if (!job.operations.idle() && &operation == &job.operations.current()) {
    for (const auto& [peer, trainer] : job.trainers) {
      if (peer == operation.peer || job.AwaitsSeenOf(trainer)) {
        awaited.push_back(Quoted(trainer.status.label()));
      }
    }
  }
  return absl::StrCat(operation.phase, " for ", Since(job, operation.started),
                      awaited.empty() ? "" : ", waiting for ", Abridged(awaited));
}

std::string DescribeRound(const Round& round) {
  const std::string shards = NameShards(round.Unanswered());
  const std::optional<v1::Progress> progress = round.Progress();
  if (!progress) return "waiting for " + shards;
  return absl::StrCat(progress->activity(), " on ", shards, ": ",
                      FormatBytes(progress->done_bytes()), " of ",
                      FormatBytes(progress->total_bytes()));
}

std::vector<std::string> AwaitedRanks(const Job& job) {
  std::vector<std::string> awaited;
  for (std::uint32_t rank = 0; rank < job.world_size; ++rank) {
    if (job.attempt.IsPresent(rank)) continue;
    const auto claim = job.claims.find(rank);
    const std::string holder = claim == job.claims.end()
                                   ? "not claimed"
                                   : Quoted(job.trainers.at(claim->second).status.label());
    awaited.push_back(absl::StrCat("rank ", rank, " (", holder, ")"));
  }
  return awaited;
}

std::vector<std::string> AwaitedSlots(const Job& job) {
  std::vector<std::string> awaited;
  for (const auto& [peer, trainer] : job.trainers) {
    if (!trainer.elastic || !trainer.elastic->slot) continue;
    awaited.push_back(absl::StrCat("slot ", trainer.elastic->slot->index, " (",
                                   Quoted(trainer.status.label()), ")"));
  }
  const std::size_t free = job.world_size - job.attempt.next_slot + job.attempt.returned.size();
  if (free > 0) awaited.push_back(absl::StrCat(free, " that no trainer has taken"));
  return awaited;
}

std::string DescribeStep(const Job& job) {
  if (!job.slot_queue.empty() && !job.claims.empty()) {
    const auto& [rank, holder] = *job.claims.begin();
    return absl::StrCat("elastic trainers wait for ",
                        Quoted(job.trainers.at(holder).status.label()), " to give up rank ", rank);
  }
  if (job.losses > 0 && !job.slot_queue.empty() && !job.attempt.waiting_since) {
    return absl::StrCat("trainers that failed or joined in step ", job.state.step(),
                        " wait for the others to finish it");
  }
  if (!job.attempt.waiting_since || job.attempt.queued) return "";
  return absl::StrCat("step ", job.state.step(), " has waited ",
                      Since(job, job.attempt.waiting_since), " for ",
                      Abridged(job.attempt.next_slot > 0 ? AwaitedSlots(job) : AwaitedRanks(job)));
}

std::string DescribeWait(const Job& job) {
  if (const auto missing = job.cluster.MissingShards(job.cluster.size); !missing.empty()) {
    return "waiting for " + NameShards(missing);
  }
  std::vector<std::string> parts = {DescribeStep(job)};
  for (const OperationQueue* queue : {&job.operations, &job.archive, &job.checks, &job.amends}) {
    if (!queue->idle()) parts.push_back(DescribeOperation(job, queue->current()));
  }
  for (const auto& [id, round] : job.cluster.rounds) {
    if (round->job() == job.name && !round->done()) parts.push_back(DescribeRound(*round));
  }
  if (!job.idle()) parts.emplace_back(job.cluster.CheckDiskAnswers().message());
  std::erase(parts, "");
  return absl::StrJoin(parts, "; ");
}

void DescribePhase(const Job& job, v1::JobStatus& status) {
  if (job.suspended && job.copies.primaries.empty()) {
    status.set_phase("offline");
    status.set_detail(
        "it goes on from its last step once every shard is back, or is replaced and has a standby");
    return;
  }
  status.set_phase("ready");
  status.set_detail(DescribeWait(job));
  for (const OperationQueue* queue : {&job.checks, &job.archive, &job.operations}) {
    if (!queue->idle()) status.set_phase(queue->current().phase);
  }
  if (!job.operations.idle()) return;
  if (job.unloaded) {
    status.set_phase("unloaded");
  } else if (job.presence == Job::Presence::kOffline) {
    status.set_phase("offline");
    if (status.detail().empty()) status.set_detail(job.offline_reason);
  } else if (!job.view.damage().empty()) {
    status.set_phase("damaged");
    status.set_detail(job.view.damage());
  }
}

}  // namespace

v1::JobStatus Describe(const Job& job) {
  v1::JobStatus status;
  status.set_name(job.name);
  DescribePhase(job, status);
  status.set_step(job.state.step());
  if (job.state.has_last()) *status.mutable_last() = job.state.last();
  status.set_tensors(ModelTensorCount(job.spec));
  for (const v1::TensorSpec& tensor : job.spec.tensors()) {
    if (IsFileTensor(tensor)) break;
    const std::uint64_t elements = ElementCount(tensor);
    status.set_elements(status.elements() + elements);
    if (tensor.trainable()) status.set_trainable_elements(status.trainable_elements() + elements);
  }
  for (const TierBytes& footprint : job.footprints) {
    status.set_reserved_bytes(status.reserved_bytes() + footprint.total());
    status.set_gpu_reserved_bytes(status.gpu_reserved_bytes() + footprint.gpu);
  }
  status.set_world_size(job.world_size);
  for (const auto& [peer, trainer] : job.trainers) {
    v1::TrainerStatus& shown = *status.add_trainers() = trainer.status;
    shown.set_elastic(trainer.elastic.has_value());
  }
  status.mutable_stalled()->Add(job.stalled.begin(), job.stalled.end());
  status.set_head(job.snapshots.head());
  if (const v1::SnapshotInfo* head = FindSnapshot(job, job.snapshots.head())) {
    *status.mutable_head_info() = *head;
  }
  status.set_script(job.own_policy.script());
  status.set_output_dir(job.own_policy.output_dir());
  status.set_snapshot_error(job.snapshot_error);
  status.set_snapshot_every_seconds(SnapshotInterval(job).count());
  DescribeSurvival(job, status);
  const Time now = job.cluster.now();
  status.set_step_wait_seconds(Seconds(now - job.attempt.waiting_since.value_or(now)).count());
  job.tally.Describe(job.cluster.uptime(), status);
  for (const auto& [id, round] : job.cluster.rounds) {
    if (round->job() != job.name) continue;
    if (const std::optional<v1::Progress> progress = round->Progress()) {
      *status.add_progress() = *progress;
    }
  }
  return status;
}

const char* PhaseOfTime(const Job& job) {
  if (!job.operations.idle()) return job.operations.current().phase;
  if (job.presence != Job::Presence::kLoaded) return "offline";
  if (job.attempt.next_slot > 0) return "computing";
  if (!job.attempt.finished.empty() || !job.attempt.arrivals.empty()) return "waiting";
  return job.claims.empty() ? "idle" : "computing";
}

}  // namespace paramd::server
