#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/limits.h"
#include "core/status.h"
#include "server/coordinator/coordinator.h"
#include "server/shard/shard.h"

namespace paramd::test {

// The real coordinator, shards and snapshot directory, wired together on the calling thread. What
// they send one another waits in one queue until it is delivered. There is no catalog.
class WiredCluster final : private server::Effects {
 public:
  using Listener = std::function<void(const v1::CoordinatorMessage&)>;

  static constexpr std::uint64_t kShardMemoryBytes = 4 * kMiB;

  // The shards have joined on return, and the epoch starts with the first deliveries.
  WiredCluster(snapshot::Store store, std::uint32_t shards, std::uint32_t spares = 0,
               std::uint64_t memory_bytes = kShardMemoryBytes);

  server::Coordinator& coordinator() { return coordinator_; }
  server::Shard& shard(std::uint32_t index) { return *shards_.at(index); }

  // Delivers the oldest message, or does the oldest disk work. False if there is none.
  bool Deliver();
  void Settle();
  // `observer` runs after each delivery.
  void Observe(std::function<void()> observer) { observer_ = std::move(observer); }

  // Moves the clock on by one tick.
  void Tick();
  // The shard loses its memory and the messages on their way, then joins again.
  void RestartShard(std::uint32_t index);

  // A trainer's session.
  server::PeerId Connect(Listener listener);
  void Send(server::PeerId peer, const v1::TrainerMessage& message);
  void Disconnect(server::PeerId peer);

  template <typename Request, typename Result>
  using Method = void (server::Coordinator::*)(const Request&,
                                               const server::Coordinator::Callback<Result>&);

  // Makes a one-shot call, and settles. Fails with DEADLINE_EXCEEDED if that brings no answer.
  template <typename Request, typename Result>
  absl::StatusOr<Result> Call(Method<Request, Result> method, const Request& request) {
    const auto answer = std::make_shared<absl::StatusOr<Result>>(DeadlineExceeded("no answer"));
    (coordinator_.*method)(
        request, [answer](absl::StatusOr<Result> result) { *answer = std::move(result); });
    coordinator_.Run();
    Settle();
    return *answer;
  }

 private:
  void Join(std::uint32_t index);
  v1::ShardMessage::Answer Obey(server::Shard& shard, const v1::Command& command) const;

  void SendToTrainer(server::PeerId trainer, const v1::CoordinatorMessage& message) override;
  void SendToShard(std::uint32_t shard, const v1::Command& command) override;
  void UseDisk(std::uint64_t id, std::function<void(const snapshot::Store&)> work) override;
  void CutOffShard(std::uint32_t /*shard*/) override {}
  void CatalogEpoch(std::uint64_t /*number*/) override {}
  void CatalogSize(const v1::ClusterSize& /*size*/) override {}
  void CatalogJob(const v1::CatalogEntry& /*entry*/) override {}
  void CatalogStep(const std::string& /*job*/, const v1::StepOutcome& /*outcome*/) override {}
  void ForgetJob(const std::string& /*job*/) override {}
  void Log(const server::LogEntry& /*entry*/) override {}

  const snapshot::Store store_;
  const std::uint64_t memory_bytes_;
  std::vector<std::shared_ptr<server::Shard>> shards_;
  std::map<server::PeerId, Listener> listeners_;
  server::PeerId last_peer_ = 0;
  std::deque<std::function<void()>> queue_;
  std::function<void()> observer_;
  server::Time now_;
  server::Coordinator coordinator_;
};

}  // namespace paramd::test
