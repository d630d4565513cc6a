#include "tests/cc/simulation/deployment.h"

#include <algorithm>

#include "tests/cc/simulation/programs.h"

namespace paramd::simulation {
namespace {

using namespace std::chrono_literals;

// Deadlines are short, so that a run of seconds meets them.
server::Settings DrawSettings(Dice& dice) {
  server::Settings settings{.trainer_timeout = 2s, .disk_timeout = 1s, .rejoin_time = 600ms};
  settings.shards = 1 + dice.Below(kDaemons);
  settings.policy.snapshot_every_steps = dice.OneIn(2) ? 0 : 2 + dice.Below(6);
  settings.policy.snapshot_every = dice.OneIn(4) ? 3s : 0s;
  settings.policy.keep_snapshots = 1 + dice.Below(2);
  settings.policy.slot_timeout = 2s;
  return settings;
}

}  // namespace

Deployment::Deployment(World& world) : world_(world), settings_(DrawSettings(world.dice)) {
  const std::uint32_t nodes = world.dice.OneIn(4) ? 1 : 2 + world.dice.Below(kDaemons - 1);
  for (std::uint32_t index = 0; index < kDaemons; ++index) {
    homes_[index] = &every_home_.emplace_back();
    homes_[index]->node = absl::StrCat("node", index % nodes);
    StartDaemon(index);
  }
  Relaunch();
  Supervise();
}

void Deployment::Supervise() {
  for (std::uint32_t index = 0; index < kDaemons; ++index) {
    if (!daemon(index).process.alive()) StartDaemon(index);
  }
  for (std::size_t client = 0; client < clients_.size(); ++client) {
    if (!clients_[client]->process().alive()) StartClient(client);
  }
  world_.timeline.After(world_.dice.Between(10ms, 400ms), [this] { Supervise(); });
}

void Deployment::StartDaemon(std::uint32_t index) {
  Home& home = *homes_[index];
  Daemon& daemon = every_daemon_.emplace_back(
      world_.timeline, absl::StrCat("shard", index, "#", every_daemon_.size()), home);
  if (index == 0) daemon.coordinator.emplace(world_, daemon.process, settings_, home.catalog);
  daemon.shard.emplace(world_, daemon.process, index, home);
  daemons_[index] = &daemon;
}

std::vector<std::uint32_t> Deployment::Neighbours(std::uint32_t index) const {
  std::vector<std::uint32_t> found;
  for (std::uint32_t other = 0; other < kDaemons; ++other) {
    if (homes_[other]->node == homes_[index]->node) found.push_back(other);
  }
  return found;
}

void Deployment::LoseHome(std::uint32_t index) {
  // Without the catalog, the size is that of the flag again, and some copies may come too late.
  if (index == 0 && is_resized()) world_.referee.AllowRollback();
  const std::string node = homes_[index]->node;
  homes_[index] = &every_home_.emplace_back();
  homes_[index]->node = node;
}

void Deployment::Replace(std::uint32_t index) {
  world_.gone_processes.insert(daemon(index).shard->process_id());
  LoseHome(index);
  StartDaemon(index);
}

bool Deployment::is_resized() const {
  const std::uint32_t shards = homes_[0]->catalog.size.shards();
  return shards != 0 && shards != settings_.shards;
}

void Deployment::StartClient(std::size_t client) {
  const std::string life = absl::StrCat("#", every_client_.size());
  if (client == 0) {
    every_client_.push_back(NewReader(world_, "reader" + life, reads_));
  } else if (elastic_) {
    every_client_.push_back(NewElasticTrainer(world_, "elastic" + life, slots_));
  } else {
    const auto rank = static_cast<std::uint32_t>(client - 1);
    every_client_.push_back(NewRank(world_, absl::StrCat("rank", rank, life), rank, slots_));
  }
  clients_[client] = every_client_.back().get();
}

void Deployment::StartWriter() {
  every_client_.push_back(NewWriter(world_, absl::StrCat("writer#", every_client_.size())));
}

void Deployment::Relaunch() {
  for (const std::unique_ptr<Client>& client : every_client_) client->AskToLeave();
  elastic_ = world_.dice.OneIn(2);
  slots_ = 1 + world_.dice.Below(kMostSlots);
  const std::uint32_t trainers = elastic_ ? 1 + world_.dice.Below(3) : slots_;
  clients_.resize(1 + trainers);
  for (std::size_t client = 0; client < clients_.size(); ++client) StartClient(client);
}

void Deployment::KillStrays() {
  for (const std::unique_ptr<Client>& client : every_client_) {
    if (std::ranges::count(clients_, client.get()) == 0) client->process().Exit();
  }
}

}  // namespace paramd::simulation
