#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "tests/cc/simulation/client.h"
#include "tests/cc/simulation/coordinator_driver.h"
#include "tests/cc/simulation/shard_driver.h"

namespace paramd::simulation {

// Daemons past the cluster's size are spares.
inline constexpr std::uint32_t kDaemons = 3;

// Shard 0's process also runs the coordinator.
struct Daemon {
  Daemon(Timeline& timeline, std::string name, Home& its_home)
      : process(timeline, std::move(name)), home(its_home) {}

  Process process;
  Home& home;
  std::optional<CoordinatorDriver> coordinator;
  std::optional<ShardDriver> shard;
};

// The processes of a run, kept going as Kubernetes would: one that exits is soon replaced.
class Deployment {
 public:
  // Draws the settings and the program, and starts everything.
  explicit Deployment(World& world);

  // These return the latest processes, which may be dead.
  Daemon& daemon(std::uint32_t index) { return *daemons_[index]; }
  const std::vector<Client*>& clients() const { return clients_; }  // The reader, then trainers.
  std::uint64_t reads() const { return reads_; }

  // Starts a process in that client's place, even if an earlier one still runs.
  void StartClient(std::size_t client);
  // Starts a writer, which is not restarted when it exits.
  void StartWriter();
  // Asks every client to leave, and starts a program that is drawn anew.
  void Relaunch();
  // Kills the clients that would not be restarted: writers, and those that were replaced. Daemons
  // that were replaced stay.
  void KillStrays();

  // The daemons that are on the same node as that one, which is among them.
  std::vector<std::uint32_t> Neighbours(std::uint32_t index) const;
  // Starts a daemon with that index on an empty node, even if an earlier one still runs.
  void Replace(std::uint32_t index);
  // The next daemon with that index starts on an empty node.
  void LoseHome(std::uint32_t index);
  bool is_resized() const;

 private:
  void Supervise();
  void StartDaemon(std::uint32_t index);

  World& world_;
  server::Settings settings_;
  std::deque<Home> every_home_;
  std::array<Home*, kDaemons> homes_{};
  bool elastic_ = false;
  std::uint32_t slots_ = 0;
  std::uint64_t reads_ = 0;

  std::array<Daemon*, kDaemons> daemons_{};
  std::vector<Client*> clients_;
  std::deque<Daemon> every_daemon_;
  std::vector<std::unique_ptr<Client>> every_client_;
};

}  // namespace paramd::simulation
