#include "tests/cc/simulation/coordinator_driver.h"

#include <algorithm>

#include "core/status.h"

namespace paramd::simulation {
namespace {

// The coordinator's log is the only sign of these paths.
constexpr std::pair<const char*, const char*> kLoggedPaths[] = {
    {"was silent", "silent trainer dismissed"},
    {"made no progress", "stalled trainer dismissed"},
    {"was replaced", "rank taken over"},
    {"its creator did not finish", "half-made job discarded"},
    {"--disk-timeout", "snapshot timed out"},
    {"not stopping yet", "stop postponed"},
    {"the update that it missed", "missed update"},
};

}  // namespace

CoordinatorDriver::CoordinatorDriver(World& world, Process& process,
                                     const server::Settings& settings,
                                     server::CatalogContents& catalog)
    : world_(world),
      process_(process),
      catalog_(catalog),
      coordinator_(*this, settings, catalog, world.dice.Bits()) {
  world.network.Serve(kSessionAddress, process, [this](Socket& socket) { AcceptTrainer(socket); });
  world.network.Serve(kJoinAddress, process, [this](Socket& socket) { AcceptShard(socket); });
  process.After(Duration(0), [this] { Tick(); });
  process.AtExit([this] { OnExit(); });
}

void CoordinatorDriver::Feed(const Action& event) {
  coordinator_.SetTime(server::Time(world_.timeline.now()));
  event();
  coordinator_.Run();
}

void CoordinatorDriver::Tick() {
  Feed([&] { coordinator_.OnTick(); });
  CheckWaitsAreExplained();
  process_.After(server::Coordinator::kTick, [this] { Tick(); });
}

void CoordinatorDriver::CheckWaitsAreExplained() {
  const bool someone_waits = std::ranges::any_of(sessions_, [](const auto& entry) {
    return !entry.second.over && !entry.second.unanswered.empty();
  });
  if (!someone_waits) return;
  const v1::ClusterStatus cluster = status();
  world_.journal.Expect(Invariant::kProgress,
                        !cluster.jobs().empty() && !cluster.jobs(0).detail().empty(),
                        "a trainer waits, and the status does not say for what");
}

void CoordinatorDriver::AcceptTrainer(Socket& socket) {
  const server::PeerId peer = ++last_peer_;
  sessions_[peer] = {&socket};
  socket.Listen<v1::TrainerMessage>(
      [this, peer](const v1::TrainerMessage& message) {
        Session& session = sessions_.at(peer);
        if (message.id() != 0) session.unanswered.insert(message.id());
        if (message.has_end_write() && !session.over)
          world_.referee.OnEndWrite(message.end_write());
        Feed([&] { coordinator_.OnTrainerMessage(peer, message); });
      },
      [this, peer] {
        sessions_.erase(peer);
        Feed([&] { coordinator_.OnTrainerGone(peer); });
      });
}

void CoordinatorDriver::AcceptShard(Socket& socket) {
  socket.Listen<v1::ShardMessage>(
      [this, &socket](const v1::ShardMessage& message) {
        Feed([&] { OnShardMessage(socket, message); });
      },
      [this, &socket] { Feed([&] { OnShardGone(socket); }); });
}

void CoordinatorDriver::OnShardMessage(Socket& socket, const v1::ShardMessage& message) {
  if (message.has_hello()) {
    if (!coordinator_.OnShardHello(message.hello()).ok()) return socket.Close();
    const v1::ShardMessage::Hello& hello = message.hello();
    members_[hello.index()] = {&socket, hello.process_id()};
    // A lost stream excuses nothing, but a lost process has taken its memory with it.
    const auto lost = lost_.find(hello.index());
    if (lost != lost_.end() && lost->second != hello.process_id()) world_.referee.AllowRollback();
    return;
  }
  for (const auto& [shard, member] : members_) {
    if (member.socket == &socket) coordinator_.OnShardMessage(shard, message);
  }
}

void CoordinatorDriver::OnShardGone(const Socket& socket) {
  const v1::ClusterStatus cluster = status();
  for (const v1::ShardStatus& shard : cluster.shards()) {
    const auto member = members_.find(shard.index());
    if (member == members_.end() || member->second.socket != &socket) continue;
    if (!member->second.dismissed && !shard.spare()) {
      lost_.try_emplace(shard.index(), member->second.process_id);
      world_.referee.OnShardLost();
    }
    members_.erase(member);
    coordinator_.OnShardGone(shard.index());
  }
}

void CoordinatorDriver::OnExit() {
  if (!may_exit_) world_.referee.AllowRollback();
}

void CoordinatorDriver::SendToTrainer(server::PeerId trainer,
                                      const v1::CoordinatorMessage& message) {
  if (message.has_write_grant()) world_.referee.OnWriteGrant();
  if (message.slot_grant().has_scatter_as())
    world_.referee.OnSlotInDoubt(message.slot_grant().stamp());
  const auto found = sessions_.find(trainer);
  if (found == sessions_.end()) return;
  Session& session = found->second;
  session.unanswered.erase(message.id());
  session.over |= message.id() == 0 && message.has_error();
  session.socket->Send(message);
}

void CoordinatorDriver::SendToShard(std::uint32_t shard, const v1::Command& command) {
  if (shard == 0) world_.referee.OnCommand(command);
  if (command.has_begin_epoch() && shard == 0) {
    recovering_ = true;
    may_exit_ = false;
  }
  if (command.has_allocate() || command.has_reinstate()) lost_.clear();
  const auto member = members_.find(shard);
  if (member == members_.end()) return;
  if (command.has_dismiss()) {
    member->second.dismissed = true;
    may_exit_ |= shard == 0;
    if (command.dismiss().has_error()) world_.referee.AllowRollback();
  }
  member->second.socket->Send(command);
}

void CoordinatorDriver::UseDisk(std::uint64_t id,
                                std::function<void(const snapshot::Store&)> work) {
  const Duration now = world_.timeline.now();
  disk_busy_until_ = std::max(disk_busy_until_, now + world_.DiskDelay());
  const bool is_recovery = std::exchange(recovering_, false);
  process_.After(disk_busy_until_ - now, [this, is_recovery, work = std::move(work)] {
    if (is_recovery && world_.bug == PlantedBug::kRecoveryToNewest) MakeNewestTheHead();
    {
      const FailingDisk disk(world_.DiskTrouble());
      work(world_.store);
    }
    world_.referee.OnDiskWork();
  });
  // The completion is a separate event, so that a fault can come between the work and the news of
  // it.
  disk_busy_until_ += world_.dice.Between(Duration(0), std::chrono::milliseconds(20));
  process_.After(disk_busy_until_ - now,
                 [this, id] { Feed([&] { coordinator_.OnDiskDone(id); }); });
}

void CoordinatorDriver::MakeNewestTheHead() {
  const std::vector<snapshot::StoredJob> jobs = world_.store.Scan().value();
  for (const snapshot::StoredJob& job : jobs) {
    for (const v1::SnapshotInfo& info : job.snapshots) {  // Oldest first.
      if (!info.weights_only()) PARAMD_CHECK(world_.store.SetHead(job.name, info.name()).ok());
    }
  }
}

void CoordinatorDriver::RecordSize(const v1::ClusterSize& size) {
  catalog_.size = size;
  if (!lost_.empty()) world_.referee.AllowRollback();  // The operator goes on without a shard.
}

void CoordinatorDriver::RecordStep(const std::string& /*job*/, const v1::StepOutcome& outcome) {
  for (v1::CatalogEntry& entry : catalog_.jobs) entry.set_step(outcome.step());
  world_.referee.OnCommit(outcome);
}

void CoordinatorDriver::Log(const server::LogEntry& entry) {
  world_.journal.Trace("log: ", entry.message);
  for (const auto& [words, path] : kLoggedPaths) {
    if (entry.message.find(words) != std::string::npos) world_.journal.Reach(path);
  }
}

}  // namespace paramd::simulation
