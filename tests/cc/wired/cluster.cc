#include "tests/cc/wired/cluster.h"

#include "core/host_device.h"
#include "core/protocol.h"

namespace paramd::test {

WiredCluster::WiredCluster(snapshot::Store store, std::uint32_t shards, std::uint32_t spares,
                           std::uint64_t memory_bytes)
    : store_(std::move(store)),
      memory_bytes_(memory_bytes),
      shards_(shards + spares),
      coordinator_(*this, {.shards = shards, .rejoin_time = {}}, {}, /*seed=*/1) {
  for (std::uint32_t index = 0; index < shards_.size(); ++index) Join(index);
}

bool WiredCluster::Deliver() {
  if (queue_.empty()) return false;
  const std::function<void()> event = std::move(queue_.front());
  queue_.pop_front();
  event();
  coordinator_.Run();
  if (observer_) observer_();
  return true;
}

void WiredCluster::Settle() {
  while (Deliver()) {
  }
}

void WiredCluster::Tick() {
  now_ += server::Coordinator::kTick;
  coordinator_.SetTime(now_);
  coordinator_.OnTick();
  coordinator_.Run();
}

void WiredCluster::RestartShard(std::uint32_t index) {
  shards_.at(index).reset();
  coordinator_.OnShardGone(index);
  coordinator_.Run();
  Join(index);
}

void WiredCluster::Join(std::uint32_t index) {
  shards_[index] = std::make_shared<server::Shard>(
      index, NewHostDevice(), TierBytes{.host = memory_bytes_}, /*snapshot_bytes=*/0);
  v1::ShardMessage::Hello hello;
  hello.set_protocol(kProtocol);
  hello.set_index(index);
  hello.set_limit_bytes(memory_bytes_);
  PARAMD_CHECK(coordinator_.OnShardHello(hello).ok());
  coordinator_.Run();
}

server::PeerId WiredCluster::Connect(Listener listener) {
  listeners_[++last_peer_] = std::move(listener);
  return last_peer_;
}

void WiredCluster::Send(server::PeerId peer, const v1::TrainerMessage& message) {
  coordinator_.OnTrainerMessage(peer, message);
  coordinator_.Run();
}

void WiredCluster::Disconnect(server::PeerId peer) {
  listeners_.erase(peer);
  coordinator_.OnTrainerGone(peer);
  coordinator_.Run();
}

void WiredCluster::SendToTrainer(server::PeerId trainer, const v1::CoordinatorMessage& message) {
  queue_.emplace_back([this, trainer, message] {
    const auto listener = listeners_.find(trainer);
    if (listener != listeners_.end()) listener->second(message);
  });
}

void WiredCluster::SendToShard(std::uint32_t shard, const v1::Command& command) {
  queue_.emplace_back([this, receiver = std::weak_ptr(shards_.at(shard)), command] {
    const std::shared_ptr<server::Shard> alive = receiver.lock();
    if (!alive) return;
    v1::ShardMessage message;
    *message.mutable_answer() = Obey(*alive, command);
    if (command.id() != 0) coordinator_.OnShardMessage(alive->index(), message);
  });
}

// Each command runs to its end, so no save is ever under way for an AbandonSave to find.
v1::ShardMessage::Answer WiredCluster::Obey(server::Shard& shard,
                                            const v1::Command& command) const {
  if (command.has_begin_epoch()) return shard.BeginEpoch(command);
  if (!command.has_dismiss() && !command.has_abandon_save()) {
    return shard.Start(command, {.snapshot_dir = store_.root()})();
  }
  v1::ShardMessage::Answer answer;
  answer.set_command_id(command.id());
  return answer;
}

void WiredCluster::UseDisk(std::uint64_t id, std::function<void(const snapshot::Store&)> work) {
  queue_.emplace_back([this, id, work = std::move(work)] {
    work(store_);
    coordinator_.OnDiskDone(id);
  });
}

}  // namespace paramd::test
