#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "server/shard/shard.h"
#include "tests/cc/simulation/home.h"
#include "tests/cc/simulation/shard_service.h"
#include "tests/cc/simulation/world.h"

namespace paramd::simulation {

// Stands in for server/rpc/member.cc: joins the coordinator, and runs its commands on a real shard.
class ShardDriver {
 public:
  // `home` outlives the process.
  ShardDriver(World& world, Process& process, std::uint32_t index, Home& home);

  // Asks to leave, as on SIGTERM.
  void Leave();
  // Gives up on a coordinator that has not answered, as a keepalive would.
  void TimeOut();

  std::uint64_t process_id() const { return process_id_; }

 private:
  // What the checks need to know of one copy.
  struct KnownCopy {
    std::uint64_t job_id = 0;
    std::vector<TensorId> tensors;
  };

  server::Surroundings MakeSurroundings();
  Tearing MakeTearing();
  void Join();
  void OnCommand(Socket& coordinator, const v1::Command& command);
  void OnCoordinatorGone();
  void Suspend();
  void BeginEpoch(const v1::Command& command);
  bool SourceIsBehind(const v1::Command& command);
  void RunNextCommand();
  void Answer(Socket& coordinator, const v1::Command& command, v1::ShardMessage::Answer answer);

  // The referee follows only the latest coordinator, and so only the daemons in its epoch.
  bool IsRefereed() const { return epoch_id_ == world_.ruling_epoch_id; }
  void Know(const v1::ShardMessage::Holding& holding);
  void CheckPieces(const v1::Stamp& own_stamp);

  World& world_;
  Process& process_;
  Home& home_;
  server::Shard shard_;
  ShardService service_;
  Socket* coordinator_ = nullptr;
  const std::uint64_t process_id_;
  std::uint64_t epoch_id_ = 0;
  bool leaving_ = false;
  bool suspended_ = false;
  std::deque<std::pair<Socket*, v1::Command>> commands_;  // Commands that have not started.
  std::map<std::uint64_t, KnownCopy> copies_;             // By id.
};

}  // namespace paramd::simulation
