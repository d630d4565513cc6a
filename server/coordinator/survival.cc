#include "server/coordinator/survival.h"

#include <algorithm>
#include <string>
#include <utility>

#include "server/coordinator/saving.h"

namespace paramd::server {
namespace {

std::pair<v1::Survival, std::string> Assess(const Job& job) {
  if (job.unloaded) return {v1::CLUSTER, ""};
  if (!job.CheckUsable().ok()) return {v1::SURVIVAL_UNKNOWN, "it is not in use"};
  if (job.view.writing()) return {v1::SURVIVAL_UNKNOWN, "a write or a restore is under way"};
  if (HeadIsCurrent(job)) return {v1::CLUSTER, ""};
  if (job.record.is_too_large) {
    return {v1::CONNECTION, "its buffers and trainer states are too large to be recorded"};
  }
  for (const Copy& primary : job.copies.primaries) {
    if (primary.why_not_lasting.empty()) continue;
    return {v1::CONNECTION, absl::StrCat("the memory of shard ", primary.member,
                                         " would not outlive it: ", primary.why_not_lasting)};
  }
  if (job.cluster.CountNodes() < 2) return {v1::DAEMON, "all shards are on one node"};
  const auto& standbys = job.copies.standbys;
  const bool has_all = standbys.size() == job.cluster.size;
  if (has_all &&
      std::ranges::none_of(standbys, [](const auto& at) { return at.second.unfilled; })) {
    return {v1::NODE, ""};
  }
  const bool is_under_way = has_all || job.why_no_standby.empty();
  return {v1::DAEMON, is_under_way ? "its standbys are being filled" : job.why_no_standby};
}

}  // namespace

bool AllJobsSurviveANode(const Cluster& cluster) {
  return std::ranges::all_of(cluster.jobs, [](const auto& entry) {
    const Job& job = *entry.second;
    return job.copies.primaries.empty() || Assess(job).first >= v1::NODE;
  });
}

void DescribeSurvival(const Job& job, v1::JobStatus& status) {
  auto [survives, why_not_more] = Assess(job);
  if (survives == v1::NODE && job.cluster.settings().snapshots_are_in_data_dir) {
    survives = v1::DAEMON;
    why_not_more = "its snapshots would be lost with shard 0's data directory; set --snapshot-dir";
  }
  status.set_survives(survives);
  status.set_why_not_more(std::move(why_not_more));
}

}  // namespace paramd::server
