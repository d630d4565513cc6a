#include "tests/cc/simulation/shard_driver.h"

#include <cstring>

#include "core/host_device.h"
#include "core/limits.h"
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

}  // namespace

ShardDriver::ShardDriver(World& world, Process& process, std::uint32_t index,
                         std::uint64_t& persisted_epoch)
    : world_(world),
      process_(process),
      persisted_epoch_(persisted_epoch),
      shard_(index, NewHostDevice(), {.host = kMemoryBytes}, kMemoryBytes),
      service_(world, process, shard_),
      process_id_(world.dice.Bits()) {
  process.After(Duration(0), [this] { Join(); });
}

void ShardDriver::Join() {
  coordinator_ = &world_.network.Dial(process_, kJoinAddress);
  coordinator_->Listen<v1::Command>([this](const v1::Command& command) { OnCommand(command); },
                                    [this] { OnCoordinatorGone(); });
  v1::ShardMessage message;
  v1::ShardMessage::Hello& hello = *message.mutable_hello();
  hello.set_process_id(process_id_);
  hello.set_index(shard_.index());
  hello.set_address(service_.address());
  hello.set_epoch(persisted_epoch_);
  hello.set_limit_bytes(shard_.limit().host);
  coordinator_->Send(message);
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

void ShardDriver::OnCommand(const v1::Command& command) {
  if (command.has_dismiss()) return process_.Exit();
  if (command.has_abandon_save()) return shard_.AbandonSave(command);
  if (command.has_begin_epoch()) return BeginEpoch(command);
  commands_.push_back(command);
  process_.After(world_.dice.Between(0ms, world_.Mishap(20) ? 200ms : 2ms),
                 [this] { RunNextCommand(); });
}

void ShardDriver::BeginEpoch(const v1::Command& command) {
  Suspend();
  const std::uint64_t epoch = command.stamp().epoch().number();
  const bool is_spare = command.id() == 0;
  world_.journal.Expect(
      kFencing, epoch > persisted_epoch_ || (is_spare && epoch == persisted_epoch_), "epoch ",
      epoch, " follows epoch ", persisted_epoch_, " on shard ", shard_.index());
  persisted_epoch_ = epoch;
  Answer(*coordinator_, command, shard_.BeginEpoch(command));
}

void ShardDriver::RunNextCommand() {
  if (commands_.empty()) return;
  const v1::Command command = std::move(commands_.front());
  commands_.pop_front();
  if (command.has_apply() && suspended_ && world_.bug == PlantedBug::kNoRollingForward) return;
  if (command.has_allocate() || command.has_reinstate()) suspended_ = false;
  if (command.has_allocate()) {
    CheckNoJobIsLeft();
    job_id_ = command.stamp().job_id();
    tensors_ = TensorsOn(shard_.index(), command.allocate().shard_count());
  }
  const Action finish = [this, command, coordinator = coordinator_,
                         rest = shard_.Start(command, {world_.store.root()})] {
    const FailingDisk disk(command.has_save() ? world_.DiskTrouble() : nullptr);
    Answer(*coordinator, command, rest());
  };
  if (server::Shard::EndsInBackground(command)) return process_.After(world_.DiskDelay(), finish);
  finish();
  if (!suspended_ && (command.has_apply() || command.has_advance() || command.has_reinstate())) {
    if (!command.advance().writable()) CheckPieces(command.stamp());
    service_.set_fence(command.stamp());
  }
  service_.Resume();
}

void ShardDriver::Answer(Socket& coordinator, const v1::Command& command,
                         v1::ShardMessage::Answer answer) {
  // A Save may meet a bad disk, and a Verify may meet a deletion. No other command has a cause to
  // fail.
  if (answer.has_error() && command.has_seal() && world_.referee.HasSlotInDoubt(command.stamp())) {
    world_.journal.Reach("seal found a lost trainer's gradients");
  } else if (answer.has_error() && !server::Shard::EndsInBackground(command)) {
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

void ShardDriver::CheckNoJobIsLeft() {
  world_.journal.Expect(kProgress, !shard_.Find(job_id_).ok(), "shard ", shard_.index(),
                        " still holds the memory of an earlier job");
}

void ShardDriver::CheckPieces(const v1::Stamp& stamp) {
  if (world_.referee.IsDamaged(stamp)) return;
  v1::FrameHeader request;
  *request.mutable_stamp() = stamp;
  for (const TensorId tensor : tensors_) {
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
