#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "server/shard/shard.h"
#include "tests/cc/simulation/shard_service.h"
#include "tests/cc/simulation/world.h"

namespace paramd::simulation {

// Stands in for server/rpc/member.cc: joins the coordinator, and runs its commands on a real shard.
class ShardDriver {
 public:
  // `persisted_epoch` outlives the process.
  ShardDriver(World& world, Process& process, std::uint32_t index, std::uint64_t& persisted_epoch);

  // Asks to leave, as on SIGTERM.
  void Leave();

 private:
  void Join();
  void OnCommand(const v1::Command& command);
  void OnCoordinatorGone();
  void Suspend();
  void BeginEpoch(const v1::Command& command);
  void RunNextCommand();
  void Answer(Socket& coordinator, const v1::Command& command, v1::ShardMessage::Answer answer);

  void CheckNoJobIsLeft();
  void CheckPieces(const v1::Stamp& stamp);

  World& world_;
  Process& process_;
  std::uint64_t& persisted_epoch_;
  server::Shard shard_;
  ShardService service_;
  Socket* coordinator_ = nullptr;
  const std::uint64_t process_id_;
  bool leaving_ = false;
  bool suspended_ = false;
  std::deque<v1::Command> commands_;  // Commands that have not started.
  std::uint64_t job_id_ = 0;          // The id of the latest job.
  std::vector<TensorId> tensors_;     // That job's tensors on this shard.
};

}  // namespace paramd::simulation
