#pragma once

#include <cstdint>
#include <map>

#include "client/recovery.h"
#include "paramd/v1/session.pb.h"
#include "server/coordinator/task.h"
#include "tests/cc/simulation/world.h"

namespace paramd::simulation {

using server::Task;
using server::Until;

// A model of client/session.cc: one stream to the coordinator, with its views and heartbeats.
class Session {
 public:
  Session(World& world, Process& process);

  // Sends a message that expects no reply.
  void Send(v1::TrainerMessage message) { socket_.Send(std::move(message)); }
  // Ends with the reply's error, or with the session's.
  Task Call(v1::TrainerMessage request);
  // Start and Await are the two halves of Call.
  std::uint64_t Start(v1::TrainerMessage request);
  Task Await(std::uint64_t id);
  // The reply that was last awaited.
  const v1::CoordinatorMessage& reply() const { return reply_; }

  const v1::JobView& view() const { return view_; }
  // Gives `recovery` each view from now on.
  void Inform(client::Recovery& recovery) { recovery_ = &recovery; }
  // Ends once no write or restore is under way, with an error if the job is damaged.
  Task AwaitUsable() const;

  void End(const absl::Status& reason);
  const absl::Status& ended() const { return ended_; }

  // These set what the heartbeats report.
  void CountTransfer() { pulse_.set_transfers(pulse_.transfers() + 1); }
  void set_in_mid_step(bool in_mid_step) { pulse_.set_in_mid_step(in_mid_step); }

 private:
  void Receive(const v1::CoordinatorMessage& message);
  void Beat(Duration interval);

  World& world_;
  Process& process_;
  Socket& socket_;
  client::Recovery* recovery_ = nullptr;
  absl::Status ended_;
  v1::JobView view_;
  v1::TrainerMessage::Heartbeat pulse_;
  std::uint64_t last_id_ = 0;
  std::map<std::uint64_t, v1::CoordinatorMessage> replies_;
  v1::CoordinatorMessage reply_;
};

}  // namespace paramd::simulation
