#include "server/coordinator/loading.h"

#include <algorithm>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/saving.h"
#include "server/coordinator/snapshots.h"
#include "server/coordinator/standbys.h"

namespace paramd::server {
namespace {

// Whether the spec would fit if only the jobs that `stays` selects held memory. `state_bytes` has
// the same meaning as in Job::Allocate.
template <typename Predicate>
bool WouldFit(const Cluster& cluster, const v1::JobSpec& spec, std::uint64_t state_bytes,
              Predicate stays) {
  const Placement placement(spec, cluster.size);
  for (std::uint32_t shard = 0; shard < cluster.size; ++shard) {
    TierBytes reserved;
    if (shard == 0) {  // The coordinator's part of the job counts against shard 0.
      const std::uint64_t kept = spec.ByteSizeLong() + state_bytes;
      reserved.host = kept - std::min<std::uint64_t>(kept, kUncountedJobBytes);
    }
    for (const auto& [name, job] : cluster.jobs) {
      if (job->footprints.empty() || !stays(*job)) continue;
      reserved.gpu += job->footprints[shard].gpu;
      reserved.host += job->footprints[shard].host;
    }
    const v1::ShardMessage::Hello& hello = cluster.members.at(shard).hello;
    const TierBytes limit{.gpu = hello.gpu_limit_bytes(), .host = hello.limit_bytes()};
    if (reserved.host > limit.host) return false;
    if (!ChooseTiers(spec, placement.footprint(shard), limit, reserved).ok()) return false;
  }
  return true;
}

bool HasTrainers(const Job& job) { return !job.trainers.empty(); }

// Whether some job without trainers is busy, and may soon be idle or unloaded.
bool SomeJobIsSettling(const Cluster& cluster) {
  return std::ranges::any_of(cluster.jobs, [&](const auto& entry) {
    const Job& job = *entry.second;
    return !job.idle() && !HasTrainers(job) && !job.parked &&
           !cluster.wanting_room.contains(job.name) && cluster.CheckDiskAnswers(job.name).ok();
  });
}

// Returns null if no job can be unloaded.
Job* LongestIdleJob(const Cluster& cluster, const std::set<std::string>& except) {
  Job* found = nullptr;
  for (const auto& [name, job] : cluster.jobs) {
    if (!job->CheckUsable().ok() || !job->idle() || HasTrainers(*job)) continue;
    if (!except.contains(name) && (found == nullptr || job->used_at < found->used_at)) found = job;
  }
  return found;
}

Task SaveAndUnload(Job& job) {
  CO_RETURN_IF_ERROR(co_await SaveAndVerify(job));
  CO_RETURN_IF_ERROR(co_await AwaitArchive(job));
  if (HasTrainers(job)) co_return absl::OkStatus();  // A trainer has attached meanwhile.
  job.presence = Job::Presence::kOffline;
  job.unloaded = true;
  job.Log(Severity::kInfo, "unloaded, to make room for another job");
  co_return co_await GiveUpMemory(job);
}

// Returns null if no job in use has a standby.
Job* JobWithStandbys(const Cluster& cluster) {
  for (const auto& [name, job] : cluster.jobs) {
    if (job->CheckLoaded().ok() && !job->copies.standbys.empty()) return job;
  }
  return nullptr;
}

Task RetireAllStandbys(Job& holder, const Job& needy) {
  std::vector<std::uint32_t> shards;
  shards.reserve(holder.copies.standbys.size());
  for (const auto& [shard, standby] : holder.copies.standbys) shards.push_back(shard);
  return RetireStandbys(holder, shards,
                        "job " + Quoted(needy.name) + " needed its standbys' memory");
}

}  // namespace

Task AllocateMakingRoom(Job& job, v1::JobSpec spec, std::uint64_t state_bytes) {
  Cluster& cluster = job.cluster;
  const absl::Cleanup withdraw = [&] { cluster.wanting_room.erase(job.name); };
  for (std::set<std::string> asked;;) {
    Task allocate = job.Allocate(spec, state_bytes);
    const absl::Status status = co_await allocate;
    const bool is_wanted = !job.reviving || job.operations.size() > 1;
    if (!absl::IsResourceExhausted(status) || !is_wanted ||
        !WouldFit(cluster, spec, state_bytes, HasTrainers)) {
      co_return status;
    }
    cluster.wanting_room.insert(job.name);
    if (!SomeJobIsSettling(cluster)) {
      Job* idle = LongestIdleJob(cluster, asked);
      if (idle == nullptr) {
        Job* holder = JobWithStandbys(cluster);
        if (holder == nullptr) co_return status;
        CO_RETURN_IF_ERROR(co_await RetireAllStandbys(*holder, job));
        continue;
      }
      asked.insert(idle->name);
      idle->unloading = true;
      idle->operations.Enqueue({"unloading", SaveAndUnload(*idle),
                                [idle](const absl::Status&) { idle->unloading = false; }});
      cluster.Wake(idle->name);
    }
    co_await Until([&] { return !SomeJobIsSettling(cluster); });
  }
}

bool WouldFitInsteadOf(const Job& job, const v1::JobSpec& spec) {
  return WouldFit(job.cluster, spec, /*state_bytes=*/0,
                  [&](const Job& other) { return &other != &job && HasTrainers(other); });
}

std::uint64_t SpilledBytes(const Job& job) {
  constexpr TierBytes kUnlimited{.gpu = UINT64_MAX, .host = UINT64_MAX};
  std::optional<Placement> placement;  // It is costly, and only GPUs need it.
  std::uint64_t spilled = 0;
  for (std::uint32_t shard = 0; shard < job.footprints.size() && shard < job.cluster.size;
       ++shard) {
    if (job.cluster.members.at(shard).hello.gpu_limit_bytes() == 0) continue;
    if (!placement) placement.emplace(job.spec, job.cluster.size);
    const std::uint64_t wanted =
        ChooseTiers(job.spec, placement->footprint(shard), kUnlimited).value().bytes.gpu;
    spilled += wanted - std::min(wanted, job.footprints[shard].gpu);
  }
  return spilled;
}

Task GiveUpMemory(Job& job) {
  job.Unload();
  return job.Deallocate();
}

Task Revive(Job& job) {
  if (job.presence != Job::Presence::kOffline) co_return absl::OkStatus();
  if (job.suspended) {
    if (const absl::Status saved = co_await SaveAndVerify(job); !saved.ok()) {
      job.offline_reason =
          absl::StrCat("it stays in memory until it can be saved: ", saved.message());
      co_return saved;
    }
    CO_RETURN_IF_ERROR(co_await AwaitArchive(job));
    CO_RETURN_IF_ERROR(co_await GiveUpMemory(job));
  }
  if (!job.reviving && !job.unloaded) {  // The files may have been repaired.
    CO_RETURN_IF_ERROR(co_await AwaitArchive(job));
    CO_RETURN_IF_ERROR(co_await ListAgain(job));
  }
  const std::uint64_t reached = job.state.step();
  v1::SnapshotInfo info;
  Task restore = RestoreSnapshot(job, "", /*weights_only=*/false, info);
  const absl::Status status = co_await restore;
  if (status.ok()) {
    if (reached > info.step()) {
      job.Log(Severity::kWarning,
              absl::StrCat("rolled back from step ", reached, " to step ", info.step()));
    }
    co_return status;
  }
  job.offline_reason = std::string(status.message());
  if (absl::IsDataLoss(status) || absl::IsNotFound(status)) {
    job.offline_reason += "; put the file back, restore another snapshot, or delete the job";
  }
  job.unloaded =
      absl::IsResourceExhausted(status) && !job.spec.tensors().empty() &&
      WouldFit(job.cluster, job.spec, /*state_bytes=*/0, [](const Job&) { return false; });
  job.Log(job.unloaded ? Severity::kInfo : Severity::kError,
          (job.unloaded ? "stays unloaded: " : "cannot be loaded: ") + job.offline_reason);
  co_return status;
}

void LoadOnUse(Job& job) {
  const bool is_out = job.presence == Job::Presence::kOffline || job.unloading;
  if (!is_out || job.loading || job.reviving) return;
  job.loading = true;
  job.operations.Enqueue(
      {"loading", Revive(job), [&job](const absl::Status&) { job.loading = false; }});
}

}  // namespace paramd::server
