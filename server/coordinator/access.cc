#include "server/coordinator/access.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/job_files.h"
#include "core/limits.h"
#include "core/protocol.h"
#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/buffers.h"
#include "server/coordinator/joining.h"
#include "server/coordinator/loading.h"
#include "server/coordinator/ranks.h"
#include "server/coordinator/recording.h"
#include "server/coordinator/saving.h"
#include "server/coordinator/slots.h"
#include "server/coordinator/snapshots.h"

namespace paramd::server {
namespace {

using Message = v1::TrainerMessage;
using Presence = Job::Presence;

absl::Status Withdrawn() { return absl::CancelledError("the request was withdrawn"); }

// The interval is short enough that several heartbeats fit in either timeout.
Seconds HeartbeatInterval(const Job& job) {
  Seconds deadline = job.cluster.settings().trainer_timeout;
  if (job.policy.slot_timeout > Seconds(0)) deadline = std::min(deadline, job.policy.slot_timeout);
  return std::clamp(deadline / 8, Seconds(0.01), Seconds(1));
}

// Frees whatever slot the trainer holds.
void Release(Job& job, PeerId peer, Scattered scattered, const char* how_it_left) {
  ReleaseRank(job, peer, scattered != Scattered::kNothing, how_it_left);
  LeaveSlots(job, peer, scattered, how_it_left);
}

Scattered AsReported(bool in_mid_step) {
  return in_mid_step ? Scattered::kSomething : Scattered::kNothing;
}

// Fails unless the job has room for the changed buffers and `more_bytes`.
absl::Status ReserveForBuffers(Job& job, const BufferSizes& changed, std::uint64_t more_bytes = 0) {
  ASSIGN_OR_RETURN(const std::uint64_t bytes, CheckedBytesOf(job.state.buffers(), changed));
  return job.Reserve(bytes + TrainerStateBytes(job.state) + more_bytes);
}

// Lets the trainer in, and sends it the view and then the reply.
void Admit(Job& job, const Request& request, JoinBasis basis, bool may_train) {
  Trainer& trainer = job.trainers.at(request.peer);
  trainer.attached = true;
  trainer.may_train = may_train;
  trainer.uses_job = may_train && (basis == JoinBasis::kCreator || basis == JoinBasis::kUser);
  trainer.seen_serial = job.view.serial();
  trainer.heard_at = trainer.progressed_at = job.cluster.uptime();
  v1::CoordinatorMessage message;
  v1::CoordinatorMessage::Attached& attached = *message.mutable_attached();
  attached.set_creator(basis == JoinBasis::kCreator);
  attached.set_may_be_leftover(basis == JoinBasis::kNone);
  attached.set_lasting_id(job.state.lasting_id());
  attached.set_spilled_bytes(SpilledBytes(job));
  *attached.mutable_spec() = job.spec;
  attached.set_heartbeat_ms(static_cast<std::uint32_t>(1000 * HeartbeatInterval(job).count()));
  for (std::uint32_t shard = 0; shard < job.cluster.size; ++shard) {
    const v1::ShardMessage::Hello& hello = job.cluster.members.at(shard).hello;
    attached.add_shard_addresses(hello.address());
    attached.add_shard_nodes(hello.node());
  }
  job.SendView(request.peer);
  job.Reply(request, std::move(message));
}

// Ends a granted write whose holder has sent EndWrite.
Task CompleteWrite(Job& job, std::shared_ptr<HoldOrWrite> access) {
  ApplyBufferChanges(*job.state.mutable_buffers(), access->end_write->buffers());
  // Frees the buffers, which would otherwise live until the trainer's next hold or write.
  ModelBuffers().Swap(access->end_write->mutable_buffers());
  if (!access->end_write->tensor_steps().empty()) {
    *job.state.mutable_tensor_steps() = access->end_write->tensor_steps();
    job.state.mutable_tensor_steps()->Resize(job.spec.tensors_size(), 0);
  }
  for (const v1::Draft& state : access->end_write->states()) {
    job.state.mutable_state_bytes()->Resize(job.spec.tensors_size(), 0);
    job.state.set_state_bytes(static_cast<int>(state.tensor()), state.state_bytes());
  }
  co_return co_await job.EndChange();
}

// A job exists only once it has a snapshot to return to, so that no later fault can lose it.
Task Establish(Job& job, Request end_request) {
  const absl::Status saved = co_await SaveAutomatically(job);
  if (!saved.ok()) {
    job.Dismiss(end_request.peer, FailedPrecondition("job ", Quoted(job.name),
                                                     " was not created: ", saved.message()));
    co_await Until([&] { return job.archive.idle(); });
    // The job stays if a disk that had timed out has written the snapshot after all.
    if (job.snapshots.head().empty()) {
      CO_RETURN_IF_ERROR(co_await job.Deallocate());
      job.Forget();
      co_return absl::OkStatus();
    }
  }
  job.presence = Presence::kLoaded;
  job.Log(Severity::kInfo, absl::StrCat("created, with ", ModelTensorCount(job.spec), " tensors"));
  job.Reply(end_request, saved);
  co_return absl::OkStatus();
}

Task Create(Job& job, Request request, Message::Attach attach,
            std::shared_ptr<HoldOrWrite> access) {
  const bool may_train = attach.spec().optimizer() != v1::NO_OPTIMIZER;
  job.state.Clear();
  job.state.set_lasting_id(job.cluster.Random());
  job.state.mutable_tensor_steps()->Resize(attach.spec().tensors_size(), 0);
  AwaitOtherRanks(job, attach);
  Task allocate = AllocateMakingRoom(job, std::move(*attach.mutable_spec()), attach.buffer_bytes());
  CO_RETURN_IF_ERROR(co_await allocate);
  CO_RETURN_IF_ERROR(co_await job.BeginChange("the job was being created"));
  access->writable = true;
  if (!access->ended) Admit(job, request, JoinBasis::kCreator, may_train);
  co_await Until([&] { return access->ended; });
  if (!access->end_write) {
    job.Log(Severity::kWarning, "discarded, since its creator did not finish uploading it");
    job.Dismiss(request.peer, Aborted("the half-made job was discarded"));
    co_return co_await job.Deallocate();
  }
  job.state.set_first_step(access->end_write->first_step());
  job.state.set_step(job.state.first_step());
  Task complete = CompleteWrite(job, access);
  CO_RETURN_IF_ERROR(co_await complete);
  co_return co_await Establish(job, access->end_request);
}

Task JoinOrCreate(Job& job, Request request, Message::Attach attach) {
  if (!job.trainers.contains(request.peer)) co_return Withdrawn();
  if (job.presence == Presence::kAbsent && MayCreate(attach)) {
    job.AdoptPolicy(attach.policy());
    const auto access = job.trainers.at(request.peer).access = std::make_shared<HoldOrWrite>();
    Task create = Create(job, request, std::move(attach), access);
    co_return co_await create;
  }
  CO_RETURN_IF_ERROR(CheckMayJoin(job, attach));
  const JoinBasis basis = NoteArrival(job, attach);
  if (basis != JoinBasis::kNone && job.AdoptPolicy(attach.policy())) job.UpdateCatalog();
  Admit(job, request, basis, attach.spec().optimizer() != v1::NO_OPTIMIZER);
  co_return absl::OkStatus();
}

Task Hold(Job& job, Request request, std::shared_ptr<HoldOrWrite> access) {
  if (access->ended) co_return Withdrawn();
  CO_RETURN_IF_ERROR(job.CheckUsable());
  job.Reply(request, absl::OkStatus());
  job.holds.push_back(access);
  co_await Until([&] {
    std::erase_if(job.holds, [](const auto& hold) { return hold->ended; });
    return job.holds.empty();
  });
  co_return absl::OkStatus();
}

Task Write(Job& job, Request request, Message::BeginWrite write,
           std::shared_ptr<HoldOrWrite> access) {
  if (access->ended) co_return Withdrawn();
  CO_RETURN_IF_ERROR(job.CheckUsable());
  const Change change{write.model_fingerprint(), write.optimizer_fingerprint()};
  v1::CoordinatorMessage grant;
  grant.mutable_write_grant()->set_already_done(
      write.fills_blanks() ? job.state.blank_tensors() == 0 : change.Repeats(job.last_change));
  if (grant.write_grant().already_done()) {
    access->ended = true;
    job.Reply(request, grant);
    co_return absl::OkStatus();
  }
  // A write that breaks off may leave only the head, so the steps are saved first. A job that is
  // written all the time would do nothing else, so this happens once between two snapshots.
  if (!job.view.unsaved_write()) (co_await SaveAutomatically(job)).IgnoreError();
  CO_RETURN_IF_ERROR(co_await AwaitArchive(job));
  if (access->ended) co_return Withdrawn();
  CO_RETURN_IF_ERROR(ReserveForBuffers(job, write.buffer_sizes()));
  const Change result = change.After(job.last_change);
  const auto frozen_files = job.frozen_files;
  const std::string writer = Quoted(job.trainers.at(request.peer).status.label());
  Task begin = job.BeginChange(
      absl::StrCat(writer,
                   " wrote the weights after gradients were computed; make the same write "
                   "on every rank, or let the others wait for it"));
  CO_RETURN_IF_ERROR(co_await begin);
  const bool granted = !access->ended;
  access->writable = granted;
  if (granted) job.Reply(request, grant);
  co_await Until([&] { return access->ended; });
  if (granted && access->end_write) {
    job.last_change = result;
    if (write.fills_blanks()) job.state.clear_blank_tensors();
    job.view.set_unsaved_write(true);
    if (access->end_write->frozen_unchanged()) job.frozen_files = frozen_files;
    Task complete = CompleteWrite(job, access);
    CO_RETURN_IF_ERROR(co_await complete);
    job.Reply(access->end_request, absl::OkStatus());
    co_return absl::OkStatus();
  }
  if (granted && access->may_have_written && !write.fills_blanks()) {
    job.MarkDamaged("a write by " + writer + " broke off");
  }
  CO_RETURN_IF_ERROR(co_await job.EndChange());
  co_return granted ? absl::OkStatus() : Withdrawn();
}

absl::Status RequestHoldOrWrite(Job& job, const Request& request, const Message& message) {
  std::shared_ptr<HoldOrWrite>& access = job.trainers.at(request.peer).access;
  if (access && !access->ended) return FailedPrecondition("this trainer is holding or writing");
  RETURN_IF_ERROR(job.CheckQueueRoom());
  access = std::make_shared<HoldOrWrite>();
  // Readers share a hold, unless that would keep a step or anything else waiting for longer.
  if (message.has_hold() && !job.holds.empty() && job.operations.size() == 1) {
    job.holds.push_back(access);
    job.Reply(request, absl::OkStatus());
    return absl::OkStatus();
  }
  auto done = [access, reply = job.ReplyIfFailed(request)](const absl::Status& status) {
    access->ended = true;
    reply(status);
  };
  if (message.has_hold()) {
    job.operations.Enqueue({"held", Hold(job, request, access), std::move(done), request.peer});
  } else {
    job.operations.Enqueue({"writing", Write(job, request, message.begin_write(), access),
                            std::move(done), request.peer});
  }
  return absl::OkStatus();
}

absl::Status EndWrite(Job& job, const Request& request, const Message::EndWrite& end) {
  const std::shared_ptr<HoldOrWrite>& access = job.trainers.at(request.peer).access;
  if (!access || access->ended || !access->writable)
    return FailedPrecondition("no write was granted");
  RETURN_IF_ERROR(ValidateBuffers(end.buffers()));
  RETURN_IF_ERROR(ReserveForBuffers(job, SizesOf(end.buffers())));
  if (!end.tensor_steps().empty() && end.tensor_steps_size() != ModelTensorCount(job.spec)) {
    return InvalidArgument("there must be a step count for each tensor, or for none");
  }
  for (const std::uint64_t steps : end.tensor_steps()) {
    // A huge count could wrap around to 0, which would make Adam divide by zero.
    if (!std::in_range<std::int64_t>(steps)) return InvalidArgument("a step count is ", steps);
  }
  for (const v1::Draft& state : end.states()) RETURN_IF_ERROR(ValidateDraft(job.spec, state));
  if (!std::in_range<std::int64_t>(end.first_step())) {
    return InvalidArgument("the first step is ", end.first_step());
  }
  access->ended = true;
  access->end_write = end;
  access->end_request = request;
  return absl::OkStatus();
}

// Replies by itself unless it fails.
absl::Status Amend(Job& job, const Request& request, const Message::Amend& amend) {
  const Trainer& trainer = job.trainers.at(request.peer);
  RETURN_IF_ERROR(job.CheckQueueRoom());
  if (!trainer.may_train) return FailedPrecondition("this trainer attached without an optimizer");
  RETURN_IF_ERROR(job.CheckUsable());
  if (amend.attempt() != job.view.stamp().attempt() || job.attempt.sealed || job.view.writing()) {
    return Aborted("the job has moved on");
  }
  if (amend.after_step().size() > kMaxTrainerStateBytes) {
    return InvalidArgument("the trainer's state exceeds ", FormatBytes(kMaxTrainerStateBytes));
  }
  const bool adds_state = job.state.after_step().empty() && !amend.after_step().empty();
  const auto reply = [&job, request](const absl::Status& status) {
    if (request.id != 0 && status.ok()) job.Reply(request, status);
  };
  if (!adds_state && amend.changed_buffers().empty()) {
    job.amends.Enqueue({"amending", Nothing(), reply});  // Another rank's may still be on its way.
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(ValidateBuffers(amend.changed_buffers()));
  RETURN_IF_ERROR(
      ReserveForBuffers(job, SizesOf(amend.changed_buffers()), amend.after_step().size()));
  if (adds_state) job.state.set_after_step(amend.after_step());
  ApplyBufferChanges(*job.state.mutable_buffers(), amend.changed_buffers());
  if (!amend.changed_buffers().empty()) job.last_change = {};
  // Among several ranks, a slower one may yet ask for a snapshot that a faster one has taken. It
  // would be refused if the job counted as changed.
  if (job.claims.size() <= 1) {
    ++job.changes;
    job.current_snapshots.clear();
  }
  job.amends.Enqueue(
      {"amending", AwaitRecord(SendRecord(job, DraftRecord(job), amend.changed_buffers())), reply});
  return absl::OkStatus();
}

void SendState(Job& job, const Request& request, std::uint32_t rank) {
  v1::CoordinatorMessage message;
  // The states are set aside during the copy, so that each rank gets only its own.
  google::protobuf::RepeatedPtrField<std::string> all;
  all.Swap(job.state.mutable_trainer_states());
  v1::JobState& state = *message.mutable_state() = job.state;
  if (const int count = ModelTensorCount(job.spec); state.tensor_steps_size() > count) {
    state.mutable_tensor_steps()->Truncate(count);
  }
  if (!all.empty()) {
    state.add_trainer_states(all[std::cmp_less(rank, all.size()) ? static_cast<int>(rank) : 0]);
  }
  all.Swap(job.state.mutable_trainer_states());
  job.Reply(request, std::move(message));
}

// Returns the status to reply with, or nothing if the reply is sent elsewhere.
std::optional<absl::Status> Dispatch(Job& job, const Request& request, const Message& message) {
  const auto unless_ok = [](const absl::Status& status) {
    return status.ok() ? std::nullopt : std::optional(status);
  };
  Trainer& trainer = job.trainers.at(request.peer);
  // A reader cannot hold up a restore for ever by sending heartbeats alone.
  if (!trainer.read_only || !job.AwaitsSeenOf(trainer)) trainer.heard_at = job.cluster.uptime();
  if (message.has_detach()) {
    Release(job, request.peer, AsReported(message.detach().in_mid_step()), "detached in mid-step");
    job.Remove(request.peer);
    return absl::OkStatus();
  }
  if (!trainer.attached) return FailedPrecondition("the attach has not been answered yet");
  switch (message.kind_case()) {
    case Message::kClaim:
      RETURN_IF_ERROR(job.CheckLoaded());
      return ClaimRank(job, request.peer, message.claim());
    case Message::kFinish:
      if (trainer.elastic) return FinishSlot(job, request.peer, message.finish());
      return unless_ok(FinishRank(job, request, message.finish()));
    case Message::kMeet:
      return unless_ok(MeetRanks(job, request, message.meet()));
    case Message::kTakeSlot:
      RETURN_IF_ERROR(job.CheckLoaded());
      return unless_ok(TakeSlot(job, request, message.take_slot()));
    case Message::kLeaveSlots:
      LeaveSlots(job, request.peer, AsReported(message.leave_slots().in_mid_step()),
                 "left in mid-step");
      return absl::OkStatus();
    case Message::kHeartbeat:
      if (message.heartbeat().transfers() != trainer.heartbeat.transfers()) {
        trainer.progressed_at = trainer.heard_at;
      }
      trainer.heartbeat = message.heartbeat();
      return absl::OkStatus();
    case Message::kDiscard:
      return DiscardAttempt(job, request.peer, message.discard());
    case Message::kAmend:
      return unless_ok(Amend(job, request, message.amend()));
    case Message::kHold:
    case Message::kBeginWrite:
      return unless_ok(RequestHoldOrWrite(job, request, message));
    case Message::kEndWrite:
      return unless_ok(EndWrite(job, request, message.end_write()));
    case Message::kRelease:
      if (trainer.access && !std::exchange(trainer.access->ended, true)) {
        trainer.access->may_have_written = !message.release().nothing_written();
      }
      return absl::OkStatus();
    case Message::kReadState:
      SendState(job, request, message.read_state().rank());
      return std::nullopt;
    case Message::kSeen:
      trainer.seen_serial = std::max(trainer.seen_serial, message.seen().serial());
      if (message.seen().has_begun_attempt()) {
        trainer.begun_attempt = message.seen().begun_attempt();
      }
      return absl::OkStatus();
    case Message::kRoutes:
      // The size is limited because every status report includes the routes.
      if (std::cmp_greater(message.routes().routes_size(), job.cluster.size) ||
          message.ByteSizeLong() > job.cluster.size * kKiB) {
        return InvalidArgument("the routes are too long");
      }
      *trainer.status.mutable_routes() = message.routes().routes();
      return absl::OkStatus();
    default:
      return InvalidArgument("the request is unknown, or out of place");
  }
}

// Says how the trainer has stalled, or returns nothing if it has not.
std::optional<std::string> Diagnose(const Job& job, Trainer& trainer) {
  const Seconds now = job.cluster.uptime();
  if (const Seconds limit = job.cluster.settings().trainer_timeout;
      now - trainer.heard_at > limit) {
    return absl::StrCat("was silent for ", limit.count(), " s (see --trainer-timeout)");
  }
  const bool slot_is_open = trainer.elastic
                                ? trainer.elastic->slot.has_value()
                                : trainer.status.has_rank() && trainer.heartbeat.in_mid_step() &&
                                      !job.attempt.IsPresent(trainer.status.rank());
  // A trainer is not blamed while the job is busy, since it may be waiting for the job.
  const bool is_awaited = (slot_is_open && job.operations.idle() && job.archive.idle()) ||
                          trainer.heartbeat.computes_while_holding();
  if (!is_awaited) trainer.progressed_at = now;
  const Seconds limit = job.policy.slot_timeout;
  if (limit == Seconds(0) || now - trainer.progressed_at <= limit) return std::nullopt;
  return absl::StrCat("made no progress in its slot for ", limit.count(), " s (see slot_timeout)");
}

void NoteStalled(Job& job, const Trainer& trainer, const std::string& reason) {
  constexpr std::size_t kMostStalled = 16;
  if (job.stalled.size() == kMostStalled) job.stalled.erase(job.stalled.begin());
  v1::StalledTrainer& stalled = job.stalled.emplace_back();
  stalled.set_label(trainer.status.label());
  if (trainer.status.has_rank()) stalled.set_rank(trainer.status.rank());
  stalled.set_reason(reason);
}

void Expel(Job& job, PeerId peer, const std::string& what_it_did) {
  const std::string label = Quoted(job.trainers.at(peer).status.label());
  job.Fence(peer, Unavailable("trainer ", label, " ", what_it_did));
  Release(job, peer, Scattered::kUnknown, what_it_did.c_str());
  job.Remove(peer);
}

}  // namespace

absl::Status ValidateAttach(const Message::Attach& attach) {
  RETURN_IF_ERROR(CheckProtocol(attach.protocol(), "trainer"));
  RETURN_IF_ERROR(ValidateName("job", attach.job()));
  if (attach.label().size() > kMaxTensorNameBytes) return InvalidArgument("the label is too long");
  if (attach.world_size() > 0) RETURN_IF_ERROR(ValidateRank(attach.rank(), attach.world_size()));
  if (attach.buffer_bytes() > kMaxBufferBytes) {
    return InvalidArgument("the persistent buffers exceed ", FormatBytes(kMaxBufferBytes),
                           "; make large ones frozen parameters");
  }
  const v1::JobPolicy& policy = attach.policy();
  for (const double seconds : {policy.snapshot_every_seconds(), policy.slot_timeout_seconds()}) {
    if (std::isnan(seconds) || seconds < 0) return InvalidArgument("no wait lasts ", seconds, " s");
  }
  if (policy.has_keep_snapshots() && policy.keep_snapshots() == 0) {
    return InvalidArgument("keep_snapshots must be at least 1");
  }
  return attach.has_spec() ? ValidateSpec(attach.spec()) : absl::OkStatus();
}

void Attach(Job& job, const Request& request, const Message::Attach& attach) {
  // An earlier session is ended first, so that the new one's view shows what became of its slot.
  const auto earlier = std::ranges::find(job.trainers, attach.trainer_id(),
                                         [](const auto& entry) { return entry.second.id; });
  if (attach.trainer_id() != 0 && earlier != job.trainers.end()) {
    Expel(job, earlier->first, "lost its connection");
  }
  std::erase_if(job.stalled, [&](const auto& each) { return each.label() == attach.label(); });
  Trainer& trainer = job.trainers[request.peer];
  trainer.status.set_label(attach.label());
  trainer.id = attach.trainer_id();
  trainer.rejoined = attach.rejoin();
  trainer.read_only = attach.read_only();
  trainer.pauses = attach.pauses();
  job.operations.Enqueue({job.presence == Presence::kAbsent ? "creating" : "attaching",
                          JoinOrCreate(job, request, attach),
                          [&job, request](const absl::Status& status) {
                            if (!status.ok()) job.Dismiss(request.peer, status);
                          },
                          request.peer});
}

void HandleTrainerMessage(Job& job, PeerId peer, const Message& message) {
  const Request request{peer, message.id()};
  const std::optional<absl::Status> status = Dispatch(job, request, message);
  if (status && request.id != 0) job.Reply(request, *status);
}

void HandleTrainerGone(Job& job, PeerId peer) {
  Release(job, peer, Scattered::kUnknown, "was lost");
  job.Remove(peer);
}

void DismissReadOnlySessions(Job& job) {
  for (auto next = job.trainers.begin(); next != job.trainers.end();) {
    const auto& [peer, trainer] = *next++;
    if (trainer.read_only) job.Dismiss(peer, Unavailable("the cluster is stopping"));
  }
}

void DismissStalledTrainers(Job& job) {
  for (auto next = job.trainers.begin(); next != job.trainers.end();) {
    auto& [peer, trainer] = *next++;
    if (!trainer.attached) continue;
    if (const std::optional<std::string> fault = Diagnose(job, trainer)) {
      NoteStalled(job, trainer, *fault);
      Expel(job, peer, *fault);
    }
  }
}

}  // namespace paramd::server
