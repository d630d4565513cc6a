// A job as `paramctl status` and waiting trainers see it.
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/text.h"
#include "server/coordinator/job.h"

namespace paramd::server {
namespace {

std::string Seconds(Time::duration duration) {
  return absl::StrFormat("%.0f s", std::chrono::duration<double>(duration).count());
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

}  // namespace

std::string Job::DescribeWait() const {
  if (const std::string missing = cluster.MissingShards(); !missing.empty()) {
    return "waiting for " + missing;
  }
  std::vector<std::string> awaited;
  if (!idle()) {
    const Operation& first = operations_.front();
    for (const auto& [peer, trainer] : trainers) {
      const bool behind =
          trainer.attached && view.wants_seen() && trainer.seen_serial < view.serial();
      if (peer == first.peer || behind) awaited.push_back(Quoted(trainer.status.label()));
    }
    return absl::StrCat(first.phase, " for ",
                        Seconds(cluster.now - first.started.value_or(cluster.now)),
                        awaited.empty() ? "" : ", waiting for ", Abridged(awaited));
  }
  if (attempt.finished.empty()) return "";
  for (std::uint32_t rank = 0; rank < world_size; ++rank) {
    if (attempt.finished.contains(rank)) continue;
    const auto claim = claims.find(rank);
    const std::string holder =
        claim == claims.end() ? "not claimed" : Quoted(trainers.at(claim->second).status.label());
    awaited.push_back(absl::StrCat("rank ", rank, " (", holder, ")"));
  }
  return absl::StrCat("step ", state.step(), " has waited ",
                      Seconds(cluster.now - attempt.first_finish), " for ", Abridged(awaited));
}

v1::JobStatus Job::Describe() const {
  v1::JobStatus status;
  status.set_name(name);
  status.set_phase(idle() ? "ready" : operations_.front().phase);
  status.set_detail(DescribeWait());
  if (idle() && presence == Presence::kOffline) {
    status.set_phase("offline");
    if (status.detail().empty()) status.set_detail(offline_reason);
  } else if (idle() && !view.damage().empty()) {
    status.set_phase("damaged");
    status.set_detail(view.damage());
  }
  status.set_step(state.step());
  if (state.has_last()) *status.mutable_last() = state.last();
  status.set_tensors(spec.tensors_size());
  for (const v1::TensorSpec& tensor : spec.tensors()) {
    const std::uint64_t elements = ElementCount(tensor);
    status.set_elements(status.elements() + elements);
    if (tensor.trainable()) status.set_trainable_elements(status.trainable_elements() + elements);
  }
  for (const TierBytes& footprint : footprints) {
    status.set_reserved_bytes(status.reserved_bytes() + footprint.total());
    status.set_gpu_reserved_bytes(status.gpu_reserved_bytes() + footprint.gpu);
  }
  status.set_world_size(world_size);
  for (const auto& [peer, trainer] : trainers) *status.add_trainers() = trainer.status;
  status.set_head(snapshots.head());
  status.set_snapshot_error(snapshot_error);
  return status;
}

}  // namespace paramd::server
