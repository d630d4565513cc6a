#include "server/coordinator/reinstating.h"

#include <algorithm>

#include "server/coordinator/loading.h"
#include "server/coordinator/snapshots.h"

namespace paramd::server {
namespace {

// A shard can miss only the last update, since it has answered the seal of every later step. It
// has also acknowledged every write that it had a part in.
bool MissedUpdate(const Job& job, const v1::ShardMessage::Holding& holding) {
  return job.last_update && holding.stamp().version() < job.last_update->stamp().version();
}

// The last epoch may have ended between a change to the disk and the news of it.
void ReviewSnapshots(Job& job) {
  if (const std::shared_ptr<Save> save = std::exchange(job.save, nullptr)) {
    const v1::SnapshotInfo* stored = FindSnapshot(job, save->info.name());
    if (stored != nullptr && save->changes == job.changes &&
        absl::IsUnavailable(save->outcome.value_or(absl::OkStatus()))) {
      job.current_snapshots.insert(stored->name());
    }
  }
  std::erase_if(job.current_snapshots,
                [&](const std::string& name) { return FindSnapshot(job, name) == nullptr; });
  if (job.current_snapshots.contains(job.snapshots.head())) job.view.set_unsaved_write(false);
}

}  // namespace

Holdings HoldingsIn(const Answers& answers) {
  Holdings holdings;
  for (std::uint32_t shard = 0; shard < answers.size(); ++shard) {
    for (const v1::ShardMessage::Holding& holding : answers[shard].holdings()) {
      holdings[holding.stamp().job_id()][shard] = holding;
    }
  }
  return holdings;
}

bool CanSuspend(const Job& job) {
  if (job.suspended) return true;
  return job.CheckUsable().ok() && !job.view.writing() && !job.being_deleted &&
         !job.snapshots.head().empty();
}

bool CanReinstate(const Job& job, const Holdings& holdings) {
  if (job.footprints.size() != job.cluster.size) return false;  // The cluster was resized.
  const auto found = holdings.find(job.view.stamp().job_id());
  if (found == holdings.end() || found->second.size() != job.cluster.size) return false;
  return std::ranges::all_of(found->second, [&](const auto& entry) {
    return !MissedUpdate(job, entry.second) || entry.second.sealed();
  });
}

void RollForward(Job& job, const Holdings& holdings) {
  for (const auto& [shard, holding] : holdings.at(job.view.stamp().job_id())) {
    if (!job.last_update || !MissedUpdate(job, holding)) continue;
    job.Log(Severity::kInfo, absl::StrCat("shard ", shard, " gets the update that it missed"));
    job.cluster.effects().SendToShard(shard, *job.last_update);
  }
}

Task Reinstate(Job& job) {
  v1::Stamp& stamp = *job.view.mutable_stamp();
  *stamp.mutable_epoch() = job.cluster.epoch;
  stamp.set_attempt(stamp.attempt() + 1);
  v1::Command command = job.NewCommand();
  command.mutable_reinstate();
  const absl::Status status = co_await job.cluster.Ask(job.name, command);
  if (!status.ok()) {
    job.Log(Severity::kError, absl::StrCat("cannot be reinstated: ", status.message()));
    CO_RETURN_IF_ERROR(co_await GiveUpMemory(job));
    co_return co_await Revive(job);
  }
  job.suspended = false;
  job.presence = Job::Presence::kLoaded;
  ReviewSnapshots(job);
  job.view.set_discards(0);
  job.view.set_pausing(false);
  job.Publish();
  job.Record();
  job.Log(Severity::kInfo, absl::StrCat("reinstated at step ", job.state.step()));
  co_return absl::OkStatus();
}

Task GiveUpMemory(Job& job) {
  job.Unload();
  return job.Deallocate();
}

}  // namespace paramd::server
