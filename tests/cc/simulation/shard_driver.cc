#include "tests/cc/simulation/shard_driver.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/match.h"
#include "core/limits.h"
#include "core/protocol.h"
#include "core/status.h"

namespace paramd::simulation {
namespace {

using namespace std::chrono_literals;
using enum Invariant;

// This is so much that no update waits for a save, which would block the only thread.
constexpr std::uint64_t kMemoryBytes = kGiB;

v1::ShardMessage LeavingMessage() {
  v1::ShardMessage message;
  message.mutable_leaving();
  return message;
}

// Reads straight from the other daemon's shard.
class DirectSource final : public server::Source {
 public:
  DirectSource(World& world, ShardService& service) : world_(world), service_(service) {}

  transport::Completion Gather(const v1::Stamp& stamp, v1::Part part,
                               std::vector<transport::Transfer> into) override {
    transport::Completion done(1);
    done.Finish(Read(stamp, part, into));
    return done;
  }

 private:
  absl::Status Read(const v1::Stamp& stamp, v1::Part part,
                    const std::vector<transport::Transfer>& into) {
    v1::FrameHeader request;
    *request.mutable_stamp() = stamp;
    request.mutable_gather()->set_part(part);
    for (const transport::Transfer& transfer : into) {
      if (!service_.is_reachable() || world_.Mishap(400)) return Unavailable("the link is down");
      request.clear_ranges();
      AddRange(request, transfer.piece->tensor);
      ASSIGN_OR_RETURN(const transport::Readable read, service_.Gather(request));
      std::ranges::copy(read.ranges.front().view.HostBytes(),
                        transfer.memory.view.HostBytes().begin());
    }
    return absl::OkStatus();
  }

  World& world_;
  ShardService& service_;
};

}  // namespace

ShardDriver::ShardDriver(World& world, Process& process, std::uint32_t index, Home& home)
    : world_(world),
      process_(process),
      home_(home),
      shard_(index, NewTearingDevice(MakeTearing()), {.host = kMemoryBytes}, kMemoryBytes,
             MakeSurroundings()),
      service_(world, process, shard_),
      process_id_(world.dice.Bits()) {
  for (auto& [id, fds] : home.memory.Inherit()) {
    const absl::Status adopted = shard_.Adopt(id, std::move(fds));
    world.journal.Reach(adopted.ok() ? "inherited memory" : "memory that kills", adopted.message());
    if (adopted.ok()) continue;
    world.journal.Expect(kNoLoss, absl::StrContains(adopted.message(), "in a row"),
                         adopted.message());
    home.memory.Release(id);
    world.referee.OnMemoryLost();
  }
  process.AtExit([this] { world_.gone_processes.insert(process_id_); });
  process.After(Duration(0), [this] { Join(); });
}

server::Surroundings ShardDriver::MakeSurroundings() {
  auto open = [this](const v1::Command::Source& source, const transport::Caller& /*caller*/) {
    return std::make_unique<DirectSource>(world_, *world_.services.at(source.address()));
  };
  return {&home_.memory, std::move(open)};
}

Tearing ShardDriver::MakeTearing() {
  const auto draw = [this](std::size_t segments) -> std::size_t {
    return world_.tears_updates && world_.Mishap(20) ? 1 + world_.dice.Below(segments) : 0;
  };
  const auto die = [this] {
    world_.journal.Reach("killed in mid-update", process_.name());
    home_.memory.Freeze();
    process_.Exit();
  };
  return {draw, die, world_.bug == PlantedBug::kNoJournal};
}

void ShardDriver::Join() {
  // Shard 0 joins the coordinator in its own process, even after another has taken the address.
  Socket& socket =
      world_.network.Dial(process_, shard_.index() == 0 ? process_.name() : kJoinAddress);
  coordinator_ = &socket;
  socket.Listen<v1::Command>(
      [this, &socket](const v1::Command& command) { OnCommand(socket, command); },
      [this, &socket] {
        if (coordinator_ == &socket) OnCoordinatorGone();
      });
  v1::ShardMessage message;
  v1::ShardMessage::Hello& hello = *message.mutable_hello();
  hello.set_protocol(kProtocol);
  hello.set_process_id(process_id_);
  hello.set_index(shard_.index());
  hello.set_address(service_.address());
  hello.set_node_id(home_.node);
  hello.set_holds_copies(shard_.holds_copies());
  hello.set_epoch(home_.epoch);
  hello.set_limit_bytes(shard_.limit().host);
  coordinator_->Send(message);
}

void ShardDriver::TimeOut() {
  if (coordinator_ == nullptr) return;
  if (world_.bug != PlantedBug::kDeposedIsObeyed) coordinator_->Close();
  OnCoordinatorGone();
}

void ShardDriver::Leave() {
  leaving_ = true;
  if (coordinator_ == nullptr) return process_.Exit();
  coordinator_->Send(LeavingMessage());
}

void ShardDriver::OnCoordinatorGone() {
  coordinator_ = nullptr;
  Suspend();
  if (leaving_) return process_.Exit();
  process_.After(100ms, [this] { Join(); });
}

void ShardDriver::Suspend() {
  commands_.clear();
  suspended_ = true;
  shard_.SuspendAll();
  service_.Resume();
}

void ShardDriver::OnCommand(Socket& coordinator, const v1::Command& command) {
  const bool is_refused = absl::IsAlreadyExists(FromProto(command.dismiss().error()));
  if (is_refused && epoch_id_ == 0) return;  // It tries again once the stream has ended.
  if (command.has_dismiss()) return process_.Exit();
  if (command.has_abandon_save()) return shard_.AbandonSave(command);
  if (command.has_begin_epoch()) return BeginEpoch(command);
  if (command.has_ping()) return Answer(coordinator, command, {});
  commands_.emplace_back(&coordinator, command);
  process_.After(world_.dice.Between(0ms, world_.Mishap(20) ? 200ms : 2ms),
                 [this] { RunNextCommand(); });
}

void ShardDriver::BeginEpoch(const v1::Command& command) {
  Suspend();
  const std::uint64_t epoch = command.stamp().epoch().number();
  const bool is_spare = command.id() == 0;
  world_.journal.Expect(kFencing, epoch > home_.epoch || (is_spare && epoch == home_.epoch),
                        "epoch ", epoch, " follows epoch ", home_.epoch, " on shard ",
                        shard_.index());
  home_.epoch = epoch;
  epoch_id_ = command.stamp().epoch().id();
  v1::ShardMessage::Answer answer = shard_.BeginEpoch(command);
  for (const v1::ShardMessage::Holding& holding : answer.holdings()) Know(holding);
  if (coordinator_ != nullptr) Answer(*coordinator_, command, std::move(answer));
}

void ShardDriver::Know(const v1::ShardMessage::Holding& holding) {
  const std::uint64_t id = holding.stamp().job_id();
  copies_[id] = {holding.standby_of() != 0 ? holding.standby_of() : id,
                 TensorsOn(holding.shard(), holding.shard_count())};
}

// A real read would wait for the source, which would block the only thread here.
bool ShardDriver::SourceIsBehind(const v1::Command& command) {
  if (!command.has_fill()) return false;
  const v1::Command::Source& source = command.fill().source();
  ShardService& service = *world_.services.at(source.address());
  v1::FrameHeader request;
  *request.mutable_stamp() = command.stamp();
  request.mutable_stamp()->set_job_id(source.id());
  return service.is_reachable() && service.Gather(request).status().code() == transport::kEarly;
}

void ShardDriver::RunNextCommand() {
  if (commands_.empty()) return;
  if (SourceIsBehind(commands_.front().second)) {
    return process_.After(5ms, [this] { RunNextCommand(); });
  }
  Socket* const coordinator = commands_.front().first;
  const v1::Command command = std::move(commands_.front().second);
  commands_.pop_front();
  const std::uint64_t id = command.stamp().job_id();
  if (command.has_apply() && suspended_ && world_.bug == PlantedBug::kNoRollingForward) return;
  if (command.has_allocate() || command.has_reinstate()) suspended_ = false;
  if (command.has_allocate()) {
    const v1::Command::Allocate& allocate = command.allocate();
    world_.journal.Expect(kProgress, allocate.unfilled() || !shard_.holds_copies(), "shard ",
                          shard_.index(), " still holds the memory of an earlier job");
    const bool is_standby = allocate.standby_of() != 0;
    copies_[id] = {
        is_standby ? allocate.standby_of() : id,
        TensorsOn(is_standby ? allocate.shard() : shard_.index(), allocate.shard_count())};
  }
  const server::Shard::Finisher rest = shard_.Start(command, {world_.store.root()});
  if (!process_.alive()) return;
  if (server::Shard::EndsInBackground(command)) {
    return process_.After(world_.DiskDelay(), [this, command, coordinator, rest] {
      const FailingDisk disk(command.has_save() ? world_.DiskTrouble() : nullptr);
      Answer(*coordinator, command, rest());
    });
  }
  const v1::ShardMessage::Answer answer = rest();
  Answer(*coordinator, command, answer);
  const bool has_moved =
      command.has_apply() || command.has_advance() || command.has_reinstate() || command.has_fill();
  if (!suspended_ && IsRefereed() && has_moved && !answer.has_error()) {
    if (!command.advance().writable() && !answer.unfilled()) CheckPieces(command.stamp());
    if (copies_.at(id).job_id == id) service_.set_fence(command.stamp());
  }
  service_.Resume();
}

void ShardDriver::Answer(Socket& coordinator, const v1::Command& command,
                         v1::ShardMessage::Answer answer) {
  answer.set_command_id(command.id());
  // A Save may meet a bad disk, a Verify a deletion, and a read from another copy a bad link. No
  // other command has a cause to fail.
  if (answer.has_error() && (command.has_fill() || command.seal().has_source())) {
    world_.journal.Reach("failed read from another copy");
  } else if (answer.has_error() && command.has_seal() &&
             world_.referee.HasSlotInDoubt(command.stamp())) {
    world_.journal.Reach("seal found a lost trainer's gradients");
  } else if (answer.has_error() && IsRefereed() && !server::Shard::EndsInBackground(command)) {
    const Invariant broken = command.has_seal()   ? kExactlyOnce
                             : command.has_load() ? kSoundHead
                                                  : kMatchesReference;
    world_.journal.Expect(broken, false, answer.error().message());
  }
  if (answer.command_id() == 0) return;
  v1::ShardMessage message;
  *message.mutable_answer() = std::move(answer);
  coordinator.Send(std::move(message));
}

void ShardDriver::CheckPieces(const v1::Stamp& own_stamp) {
  const KnownCopy& copy = copies_.at(own_stamp.job_id());
  v1::Stamp stamp = own_stamp;
  stamp.set_job_id(copy.job_id);
  if (world_.referee.IsDamaged(stamp)) return;
  v1::FrameHeader request;
  *request.mutable_stamp() = own_stamp;
  for (const TensorId tensor : copy.tensors) {
    request.clear_ranges();
    AddRange(request, tensor);
    for (const v1::Part part : {v1::MASTER, v1::FIRST_MOMENT}) {
      if (part == v1::FIRST_MOMENT && tensor >= kTrainableTensors) continue;
      request.mutable_gather()->set_part(part);
      const absl::StatusOr<transport::Readable> read = service_.Gather(request);
      if (!world_.journal.Expect(kMatchesReference, read.ok(), read.status().message())) return;
      Values values;
      std::memcpy(values.data(), read->ranges.front().view.HostBytes().data(), sizeof(values));
      world_.referee.CheckValues(kMatchesReference, stamp, tensor, part, values);
    }
  }
}

}  // namespace paramd::simulation
