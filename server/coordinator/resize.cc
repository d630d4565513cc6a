// Changing the number of shards. membership.cc saves the jobs and starts the new epoch.
#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/coordinator.h"
#include "server/coordinator/survival.h"

namespace paramd::server {

void Coordinator::Resize(const v1::ResizeRequest& request, const Callback<v1::Done>& done) {
  if (resizing_) return done(FailedPrecondition("the cluster is being resized already"));
  if (phase_ == Phase::kStopping) return done(Unavailable("the cluster is stopping"));
  if (const absl::Status status = CheckResize(request.shards()); !status.ok()) return done(status);
  resizing_ = {request.shards(), done};
  if (phase_ == Phase::kWaiting) SetSize(request.shards());
  for (const auto& [index, member] : cluster_.members) {
    if (index >= request.shards()) cluster_.Challenge(index);
  }
}

// A node that has vanished stays a member until a keepalive ends, a minute later. A resize that
// leaves it out need not wait for that, if standbys can stand in for it.
void Coordinator::GiveUpSilentShards() {
  if (!resizing_) return;
  for (auto& [index, member] : cluster_.members) {
    if (index < resizing_->shards || member.given_up || !cluster_.IsSilent(member)) continue;
    if (!AllJobsSurviveANode(cluster_)) return;
    member.given_up = true;
    cluster_.effects().CutOffShard(index);
  }
}

absl::Status Coordinator::CheckResize(std::uint32_t shards) const {
  if (shards == 0 || shards > kMaxShards) {
    return InvalidArgument("a cluster has 1 to ", kMaxShards, " shards, not ", shards);
  }
  if (const auto missing = cluster_.MissingShards(shards); !missing.empty()) {
    return FailedPrecondition(
        "start ", NameShards(missing), " first, with --shard-index and --coordinator",
        shards < cluster_.size ? "; only the highest indices can be left out" : "");
  }
  std::vector<TierBytes> reserved(shards);
  for (const auto& [name, job] : jobs_) {
    if (job.footprints.empty() || job.suspended) continue;
    const Placement placement(job.spec, shards);
    for (std::uint32_t shard = 0; shard < shards; ++shard) {
      const v1::ShardMessage::Hello& hello = cluster_.members.at(shard).hello;
      const absl::StatusOr<Tiers> tiers = ChooseTiers(
          job.spec, placement.footprint(shard),
          {.gpu = hello.gpu_limit_bytes(), .host = hello.limit_bytes()}, reserved[shard]);
      RETURN_IF_ERROR(Annotate(
          tiers.status(), absl::StrCat("job ", Quoted(name), " would not fit: shard ", shard)));
      reserved[shard].gpu += tiers->bytes.gpu;
      reserved[shard].host += tiers->bytes.host;
    }
  }
  return absl::OkStatus();
}

void Coordinator::SetSize(std::uint32_t shards) {
  cluster_.size = shards;
  knows_size_ = true;
  v1::ClusterSize size;
  size.set_shards(shards);
  size.set_shards_flag(cluster_.settings().shards);
  cluster_.effects().CatalogSize(size);
}

void Coordinator::AnswerResizeIfLoaded() {
  if (!resizing_) return;
  absl::Status loaded;
  for (const auto& [name, job] : jobs_) {
    if (job.reviving) return;
    if (job.presence != Job::Presence::kAbsent && !job.unloaded) loaded.Update(job.CheckUsable());
  }
  AnswerResize(Annotate(loaded, "the cluster has its new size"));
}

void Coordinator::AnswerResize(const absl::Status& status) {
  const std::optional<Resizing> resizing = std::exchange(resizing_, std::nullopt);
  if (resizing) resizing->done(status.ok() ? absl::StatusOr<v1::Done>(v1::Done()) : status);
}

}  // namespace paramd::server
