#include "tests/cc/simulation/coordinator_driver.h"

#include <algorithm>

#include "core/status.h"
#include "tests/cc/simulation/shard_service.h"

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
    {"has a standby", "filled standby"},
    {"the standby of shard", "retired standby"},
    {"from the standbys", "primary filled from its standby"},
    {"cannot use its standbys", "job saved from its standbys"},
    {"no copy of shard", "lost every copy"},
};

// The directory belongs to the latest coordinator to start.
class NumberedOwnership final : public snapshot::Ownership {
 public:
  NumberedOwnership(World& world, std::uint64_t number) : world_(world), number_(number) {}

  const std::string& owner_file() const override { return no_file_; }
  bool displaced() const override { return world_.directory_owner != number_; }
  absl::Status Check() override {
    return displaced() ? FailedPrecondition("the directory has another owner") : absl::OkStatus();
  }

 private:
  World& world_;
  const std::uint64_t number_;
  const std::string no_file_;
};

}  // namespace

CoordinatorDriver::CoordinatorDriver(World& world, Process& process,
                                     const server::Settings& settings,
                                     server::CatalogContents& catalog)
    : world_(world),
      process_(process),
      catalog_(catalog),
      number_(++world.directory_owner),
      store_(snapshot::Store::Open(world.store.root(),
                                   std::make_shared<NumberedOwnership>(world, number_))
                 .value()),
      coordinator_(*this, settings, catalog, world.dice.Bits()) {
  world.network.Serve(kSessionAddress, process, [this](Socket& socket) { AcceptTrainer(socket); });
  for (const std::string& address : {std::string(kJoinAddress), process.name()}) {
    world.network.Serve(address, process, [this](Socket& socket) { AcceptShard(socket); });
  }
  process.After(Duration(0), [this] { Tick(); });
  process.AtExit([this] {
    if (!store_.displaced()) world_.referee.OnShardLost();
  });
}

void CoordinatorDriver::Feed(const Action& event) {
  coordinator_.SetTime(server::Time(world_.timeline.now()));
  event();
  coordinator_.Run();
}

void CoordinatorDriver::Tick() {
  // The real coordinator looks at the directory about once a second.
  if (store_.displaced() && world_.dice.OneIn(5)) coordinator_.OnDisplaced();
  Feed([&] { coordinator_.OnTick(); });
  ReportSurvival();
  CheckWaitsAreExplained();
  process_.After(server::Coordinator::kTick, [this] { Tick(); });
}

void CoordinatorDriver::ReportSurvival() {
  const v1::ClusterStatus cluster = status();
  const bool has_missed_a_fault = std::ranges::any_of(members_, [&](const auto& entry) {
    return world_.gone_processes.contains(entry.second.process_id);
  });
  if (!has_missed_a_fault && cluster.restored() && !cluster.jobs().empty()) {
    world_.referee.OnWhole(cluster.jobs(0).survives());
  }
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
        if (message.has_end_write() && !session.over && !is_deposed())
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
    const v1::ShardMessage::Hello& hello = message.hello();
    if (coordinator_.Displaces(hello)) {
      const Member holder = members_.at(hello.index());
      if (holder.process_id != hello.process_id()) world_.journal.Reach("displaced a daemon");
      holder.socket->Close();
      OnShardGone(*holder.socket);
      coordinator_.Run();
    }
    if (const absl::Status joined = coordinator_.OnShardHello(hello); !joined.ok()) {
      v1::Command refusal;  // It stands for the status that ends a real stream.
      *refusal.mutable_dismiss()->mutable_error() = ToProto(joined);
      socket.Send(refusal);
      return socket.Close();
    }
    // A daemon that was replaced has come back just while its replacement is away.
    if (!is_deposed() && world_.gone_processes.contains(hello.process_id()) &&
        world_.services.at(hello.address())->is_alive()) {
      world_.referee.OnMemoryLost();
      world_.retaken_shards.insert(hello.index());
    } else if (!is_deposed() && world_.retaken_shards.erase(hello.index()) > 0) {
      world_.referee.OnMemoryLost();  // The replacement takes over after all, perhaps much later.
    }
    members_[hello.index()] = {&socket, hello.process_id()};
    return;
  }
  for (auto& [shard, member] : members_) {
    if (member.socket != &socket) continue;
    member.is_back = world_.gone_processes.contains(member.process_id);
    if (message.answer().sum_squares() != 0) sum_squares_[shard] = message.answer().sum_squares();
    coordinator_.OnShardMessage(shard, message);
  }
}

void CoordinatorDriver::OnShardGone(const Socket& socket) {
  const auto member =
      std::ranges::find(members_, &socket, [](const auto& entry) { return entry.second.socket; });
  if (member == members_.end()) return;
  const std::uint32_t shard = member->first;
  members_.erase(member);
  if (!is_deposed()) world_.referee.OnShardLost();
  coordinator_.OnShardGone(shard);
}

void CoordinatorDriver::CutOffShard(std::uint32_t shard) {
  world_.journal.Reach("resized without a silent shard");
  Socket* const socket = members_.at(shard).socket;
  socket->Close();
  process_.After(Duration(0), [this, socket] { Feed([&] { OnShardGone(*socket); }); });
}

void CoordinatorDriver::SendToTrainer(server::PeerId trainer,
                                      const v1::CoordinatorMessage& message) {
  if (message.has_write_grant() && !is_deposed()) world_.referee.OnWriteGrant();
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
  if (command.has_begin_epoch() && shard == 0) {
    recovering_ = true;
    world_.ruling_coordinator = std::max(world_.ruling_coordinator, number_);
    if (!is_deposed()) world_.ruling_epoch_id = command.stamp().epoch().id();
  }
  if (!is_deposed()) world_.referee.OnCommand(shard, command);
  if (command.has_dismiss() && store_.displaced()) world_.journal.Reach("coordinator stepped down");
  if (command.has_seal() && !command.seal().has_source()) sum_squares_.erase(shard);
  const auto member = members_.find(shard);
  if (member == members_.end()) return;
  if (command.has_begin_epoch() && command.id() != 0) {
    if (shard == 0) enlisted_.clear();
    enlisted_.insert(member->second.process_id);
    if (!is_deposed()) world_.fenced_by[member->second.process_id] = number_;
  }
  member->second.socket->Send(command);
  const bool is_for_standby = world_.referee.IsStandby(command.stamp().job_id());
  if (command.has_apply() && world_.at_next_commit) {
    world_.timeline.After(Duration(0), std::exchange(world_.at_next_commit, nullptr));
  }
  // A daemon whose replacement waits is back, and has now become the only copy.
  if ((command.has_drop() || command.advance().writable()) && is_for_standby && !is_deposed() &&
      std::ranges::any_of(members_, [&](const auto& each) { return each.second.is_back; })) {
    world_.referee.OnMemoryLost();
  }
  if ((world_.bug == PlantedBug::kAnnouncesBeforeRecording && command.has_record()) ||
      (world_.bug == PlantedBug::kStandbyIsNotAwaited && is_for_standby &&
       (command.has_record() || command.has_seal()))) {
    AnswerInAdvance(shard, command);
  }
}

void CoordinatorDriver::AnswerInAdvance(std::uint32_t shard, const v1::Command& command) {
  v1::ShardMessage message;
  message.mutable_answer()->set_command_id(command.id());
  message.mutable_answer()->set_sum_squares(sum_squares_[command.seal().source().member()]);
  process_.After(Duration(0), [this, shard, message] {
    if (members_.contains(shard)) Feed([&] { coordinator_.OnShardMessage(shard, message); });
  });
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
      work(store_);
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

void CoordinatorDriver::CatalogSize(const v1::ClusterSize& size) {
  catalog_.size = size;
  // An operator who resizes a cluster that is not whole may leave the only copy of a shard behind.
  world_.referee.AllowRollbackUnlessSaved();
}

void CoordinatorDriver::CatalogStep(const std::string& /*job*/, const v1::StepOutcome& outcome) {
  for (v1::CatalogEntry& entry : catalog_.jobs) entry.set_step(outcome.step());
  if (!is_deposed()) return world_.referee.OnCommit(outcome);
  // If its successor shares no daemon with it, only the directory can tell it, a moment later.
  const bool is_fenced = std::ranges::any_of(
      enlisted_, [&](std::uint64_t process_id) { return world_.fenced_by[process_id] > number_; });
  if (is_fenced) world_.referee.OnLateCommit(outcome);
}

void CoordinatorDriver::Log(const server::LogEntry& entry) {
  world_.journal.Trace("log: ", entry.message);
  for (const auto& [words, path] : kLoggedPaths) {
    if (entry.message.find(words) != std::string::npos) world_.journal.Reach(path);
  }
}

}  // namespace paramd::simulation
