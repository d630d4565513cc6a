#include <algorithm>
#include <array>
#include <vector>

#include "tests/cc/simulation/disturbances.h"

namespace paramd::simulation {
namespace {

using namespace std::chrono_literals;

// Half of the outages are within every deadline, and most of the others exceed one.
Duration DrawOutage(World& world) {
  return world.dice.Between(10ms, world.dice.OneIn(2) ? 500ms : 4000ms);
}

Client& AnyClient(World& world, Deployment& deployment) {
  return *world.dice.Pick(deployment.clients());
}

void BreakStream(World& world, Deployment& /*deployment*/) { world.network.BreakOne(); }

void PauseClient(World& world, Deployment& deployment) {
  Process& process = AnyClient(world, deployment).process();
  world.journal.Reach("paused client", process.name());
  process.Pause(DrawOutage(world));
}

void KillClient(World& world, Deployment& deployment) {
  Process& process = AnyClient(world, deployment).process();
  world.journal.Reach("killed client", process.name());
  process.Exit();
}

void StopClient(World& world, Deployment& deployment) {
  Client& client = AnyClient(world, deployment);
  world.journal.Reach("stopped client", client.process().name());
  client.AskToLeave();
}

void DuplicateClient(World& world, Deployment& deployment) {
  world.journal.Reach("duplicated client");
  deployment.StartClient(world.dice.Below(deployment.clients().size()));
}

void Relaunch(World& world, Deployment& deployment) {
  world.journal.Reach("new program");
  deployment.Relaunch();
}

void PauseDaemon(World& world, Deployment& deployment) {
  Process& process = deployment.daemon(world.dice.Below(kDaemons)).process;
  world.journal.Reach("paused daemon", process.name());
  process.Pause(DrawOutage(world));
}

void KillDaemon(World& world, Deployment& deployment) {
  const std::uint32_t index = world.dice.Below(kDaemons);
  world.journal.Reach(index == 0 ? "killed coordinator" : "killed shard", index);
  deployment.daemon(index).process.Exit();
  if (!world.dice.OneIn(3)) return;
  world.journal.Reach(index == 0 ? "lost catalog" : "lost data directory");
  if (index == 0 && deployment.is_resized()) world.referee.AllowRollback();
  Home& home = deployment.daemon(index).home;
  home.epoch = 0;
  home.catalog = {};
}

void KillCluster(World& world, Deployment& deployment) {
  world.journal.Reach("killed cluster");
  for (std::uint32_t index = 0; index < kDaemons; ++index) deployment.daemon(index).process.Exit();
}

std::vector<std::uint32_t> DrawNode(World& world, Deployment& deployment) {
  deployment.daemon(0).coordinator->ReportSurvival();
  world.referee.OnNodeLost();
  return deployment.Neighbours(world.dice.Below(kDaemons));
}

void LoseNode(World& world, Deployment& deployment) {
  for (const std::uint32_t index : DrawNode(world, deployment)) {
    world.journal.Reach(index == 0 ? "lost the coordinator's node" : "lost a node", index);
    deployment.daemon(index).process.Exit();
    deployment.LoseHome(index);
  }
}

// The node's daemons are replaced while they still run, and come back later.
void CutOffNode(World& world, Deployment& deployment) {
  const Duration outage = DrawOutage(world);
  const std::vector<std::uint32_t> node = DrawNode(world, deployment);
  const auto is_client = [](const Process& peer) { return !peer.name().starts_with("shard"); };
  for (const std::uint32_t index : node) {
    world.journal.Reach(index == 0 ? "replaced a running coordinator" : "replaced a running shard");
    Process& process = deployment.daemon(index).process;
    process.CutOff(outage);
    world.network.BreakBetween(process, is_client);
    deployment.Replace(index);
  }
  if (node.front() != 0) return;
  for (std::uint32_t index = 0; index < kDaemons; ++index) {
    if (std::ranges::count(node, index) > 0) continue;
    Daemon& daemon = deployment.daemon(index);
    daemon.process.After(world.dice.Between(0ms, 500ms), [&daemon] { daemon.shard->TimeOut(); });
  }
}

void SendSigterm(World& world, Daemon& daemon) {
  daemon.process.After(world.dice.Between(0ms, 50ms), [&daemon] { daemon.shard->Leave(); });
}

void StopDaemon(World& world, Deployment& deployment) {
  Daemon& daemon = deployment.daemon(world.dice.Below(kDaemons));
  world.journal.Reach("stopped daemon", daemon.process.name());
  SendSigterm(world, daemon);
}

void StopCluster(World& world, Deployment& deployment) {
  world.journal.Reach("stopped cluster");
  for (std::uint32_t index = 0; index < kDaemons; ++index) {
    SendSigterm(world, deployment.daemon(index));
  }
}

void HangDisk(World& world, Deployment& /*deployment*/) {
  world.journal.Reach("hung disk");
  world.disk_hangs_until = world.timeline.now() + DrawOutage(world);
}

void FillDisk(World& world, Deployment& /*deployment*/) {
  world.journal.Reach("full disk");
  world.disk_is_full_until = world.timeline.now() + DrawOutage(world);
}

void MakeDiskReadOnly(World& world, Deployment& /*deployment*/) {
  world.journal.Reach("read-only disk");
  world.disk_is_read_only_until = world.timeline.now() + DrawOutage(world);
}

void MakeDiskFlaky(World& world, Deployment& /*deployment*/) {
  world.journal.Reach("flaky disk");
  world.disk_is_flaky_until = world.timeline.now() + DrawOutage(world);
}

}  // namespace

void LoseNodeAtCommit(World& world, Deployment& deployment) {
  world.at_next_commit = [&] {
    if (world.stormy) LoseNode(world, deployment);
  };
}

std::span<const Disturbance> Faults() {
  static constexpr std::array kFaults = {
      BreakStream,     BreakStream, PauseClient, KillClient,       StopClient,
      DuplicateClient, Relaunch,    PauseDaemon, KillDaemon,       StopDaemon,
      StopCluster,     HangDisk,    FillDisk,    MakeDiskReadOnly, MakeDiskFlaky,
      KillCluster,     LoseNode,    CutOffNode,  LoseNodeAtCommit};
  return kFaults;
}

}  // namespace paramd::simulation
