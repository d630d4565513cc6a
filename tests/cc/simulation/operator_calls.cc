#include <algorithm>
#include <array>
#include <iterator>

#include "tests/cc/simulation/disturbances.h"

namespace paramd::simulation {
namespace {

using server::Coordinator;
using Info = absl::StatusOr<v1::SnapshotInfo>;
using Done = absl::StatusOr<v1::Done>;
using enum Invariant;

CoordinatorDriver& CoordinatorOf(Deployment& deployment) {
  return *deployment.daemon(0).coordinator;
}

// Names a snapshot that is on the disk now, though it may be gone when the call is served.
v1::SnapshotRequest AboutAnySnapshot(World& world) {
  v1::SnapshotRequest request;
  request.set_job(kJob);
  if (const auto& snapshots = world.referee.snapshots(); !snapshots.empty()) {
    request.set_name(std::next(snapshots.begin(), world.dice.Below(snapshots.size()))->first);
  }
  return request;
}

void ExpectNoDamage(World& world, const Info& info) {
  world.journal.Expect(kWholeSnapshots, !absl::IsDataLoss(info.status()), info.status().message());
}

void CreateSnapshot(World& world, Deployment& deployment) {
  v1::CreateSnapshotRequest request;
  request.set_job(kJob);
  if (world.dice.OneIn(2)) request.set_name(world.dice.OneIn(2) ? "best" : "latest");
  request.set_background(world.dice.OneIn(3));
  request.set_weights_only(world.dice.OneIn(5));
  CoordinatorOf(deployment)
      .Call(&Coordinator::CreateSnapshot, request, [&world, request](const Info& info) {
        ExpectNoDamage(world, info);
        if (!info.ok() || request.background()) return;
        const Referee::Snapshot* saved = world.referee.FindSnapshot(info->name());
        world.journal.Expect(kTrueReports, saved != nullptr && saved->state->step() == info->step(),
                             "snapshot ", info->name(), " is not on the disk as reported");
      });
}

void Restore(World& world, Deployment& deployment, const v1::SnapshotRequest& request) {
  CoordinatorOf(deployment)
      .Call(&Coordinator::RestoreSnapshot, request, [&world, request](const Info& info) {
        ExpectNoDamage(world, info);
        if (!info.ok()) return;
        const Referee::Snapshot* saved = world.referee.FindSnapshot(info->name());
        const State& live = *world.referee.live();
        const bool restored = saved != nullptr && live.weights == saved->state->weights &&
                              (request.weights_only() || (live.momenta == saved->state->momenta &&
                                                          live.step() == info->step()));
        world.journal.Expect(kTrueReports, restored, "the job does not hold snapshot ",
                             info->name(), ", which was reported restored");
      });
}

void RestoreSnapshot(World& world, Deployment& deployment) {
  v1::SnapshotRequest request = AboutAnySnapshot(world);
  request.set_weights_only(world.dice.OneIn(4));
  Restore(world, deployment, request);
}

void WriteWeights(World& /*world*/, Deployment& deployment) { deployment.StartWriter(); }

void VerifySnapshot(World& world, Deployment& deployment) {
  CoordinatorOf(deployment)
      .Call(&Coordinator::VerifySnapshot, AboutAnySnapshot(world), [&world](const Info& info) {
        ExpectNoDamage(world, info);
        if (info.ok()) world.journal.Reach("verified snapshot");
      });
}

void DeleteSnapshot(World& world, Deployment& deployment) {
  const v1::SnapshotRequest request = AboutAnySnapshot(world);
  world.referee.AllowDeletion(request.name());
  CoordinatorOf(deployment)
      .Call(&Coordinator::DeleteSnapshot, request, [&world, request](const Done& done) {
        world.journal.Expect(kTrueReports,
                             !done.ok() || world.referee.FindSnapshot(request.name()) == nullptr,
                             "snapshot ", request.name(), " was reported deleted");
      });
}

// It succeeds only while no client is attached, as just after an outage.
void DeleteJob(World& world, Deployment& deployment) {
  v1::JobRequest request;
  request.set_job(kJob);
  world.referee.AllowJobDeletion();
  CoordinatorOf(deployment).Call(&Coordinator::DeleteJob, request, [&world](const Done& done) {
    world.journal.Expect(kTrueReports, !done.ok() || world.referee.snapshots().empty(),
                         "the job was reported deleted");
  });
}

void Resize(World& world, Deployment& deployment) {
  v1::ResizeRequest request;
  request.set_shards(1 + world.dice.Below(kDaemons));
  CoordinatorDriver& coordinator = CoordinatorOf(deployment);
  const auto size = [&coordinator] {
    const v1::ClusterStatus status = coordinator.status();
    return std::ranges::count(status.shards(), false, &v1::ShardStatus::spare);
  };
  coordinator.Call(&Coordinator::Resize, request,
                   [&world, request, size, before = size()](const Done& done) {
                     if (!done.ok()) return;
                     if (size() != before) world.journal.Reach("resize", size());
                     world.journal.Expect(kTrueReports, size() == request.shards(),
                                          "the cluster was reported resized");
                   });
}

}  // namespace

std::span<const Disturbance> OperatorCalls() {
  static constexpr std::array kCalls = {CreateSnapshot, RestoreSnapshot, VerifySnapshot,
                                        DeleteSnapshot, DeleteJob,       Resize,
                                        WriteWeights};
  return kCalls;
}

void KeepRepairing(World& world, Deployment& deployment) {
  const v1::ClusterStatus status = CoordinatorOf(deployment).status();
  if (!status.jobs().empty() && status.jobs(0).phase() == "damaged") {
    v1::SnapshotRequest head;
    head.set_job(kJob);
    Restore(world, deployment, head);
  }
  world.timeline.After(std::chrono::milliseconds(700), [&] { KeepRepairing(world, deployment); });
}

}  // namespace paramd::simulation
