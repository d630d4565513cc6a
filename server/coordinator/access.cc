#include "server/coordinator/access.h"

#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/buffers.h"
#include "server/coordinator/steps.h"

namespace paramd::server {
namespace {

using Message = v1::TrainerMessage;
using Presence = Job::Presence;

absl::Status Withdrawn() { return absl::CancelledError("the request was withdrawn"); }

// Lets the trainer in, and sends it the view and then the reply.
void Admit(Job& job, const Request& request, bool creator, bool may_train) {
  Trainer& trainer = job.trainers.at(request.peer);
  trainer.attached = true;
  trainer.may_train = may_train;
  trainer.seen_serial = job.view.serial();
  v1::CoordinatorMessage message;
  v1::CoordinatorMessage::Attached& attached = *message.mutable_attached();
  attached.set_creator(creator);
  *attached.mutable_spec() = job.spec;
  for (const auto& member : job.cluster.members) {
    attached.add_shard_addresses(member ? member->hello.address() : "");
  }
  job.SendView(request.peer);
  job.Reply(request, std::move(message));
}

absl::Status CheckMayJoin(const Job& job, const Message::Attach& attach) {
  RETURN_IF_ERROR(job.CheckLoaded());
  if (job.state.step() > 0 && !attach.resume()) {
    return AlreadyExists("job ", Quoted(job.name), " already has ", job.state.step(),
                         " steps; pass resume=True to go on with it, or choose another name");
  }
  if (!attach.has_spec()) return absl::OkStatus();
  const bool reads_only = attach.spec().optimizer() == v1::NO_OPTIMIZER;
  return Annotate(
      CompareSpecs(job.spec, attach.spec(), "this trainer",
                   reads_only ? Match::kWeights : Match::kAll),
      "job " + Quoted(job.name) + " exists and differs; delete it or choose another name");
}

// Ends a granted write whose holder has sent EndWrite.
Task CompleteWrite(Job& job, std::shared_ptr<Lease> lease) {
  ApplyBufferChanges(*job.state.mutable_buffers(), lease->end_write->buffers());
  if (!lease->end_write->tensor_steps().empty()) {
    *job.state.mutable_tensor_steps() = lease->end_write->tensor_steps();
  }
  CO_RETURN_IF_ERROR(co_await job.EndChange());
  job.Reply(lease->end_request, absl::OkStatus());
  co_return absl::OkStatus();
}

Task Create(Job& job, Request request, v1::JobSpec spec, std::shared_ptr<Lease> lease) {
  const bool may_train = spec.optimizer() != v1::NO_OPTIMIZER;
  job.state.Clear();
  job.state.mutable_tensor_steps()->Resize(spec.tensors_size(), 0);
  Task allocate = job.Allocate(std::move(spec));
  CO_RETURN_IF_ERROR(co_await allocate);
  CO_RETURN_IF_ERROR(co_await job.BeginChange("the job was being created"));
  lease->writable = true;
  if (!lease->ended) Admit(job, request, /*creator=*/true, may_train);
  co_await Until([&] { return lease->ended; });
  if (!lease->end_write) {
    job.Log(Severity::kWarning, "discarded, since its creator did not finish uploading it");
    job.Dismiss(request.peer, Aborted("the half-made job was discarded"));
    co_return co_await job.Deallocate();
  }
  job.presence = Presence::kLoaded;
  job.Record();
  job.Log(Severity::kInfo, absl::StrCat("created, with ", job.spec.tensors_size(), " tensors"));
  Task complete = CompleteWrite(job, lease);
  co_return co_await complete;
}

Task JoinOrCreate(Job& job, Request request, Message::Attach attach) {
  if (!job.trainers.contains(request.peer)) co_return Withdrawn();
  if (job.presence == Presence::kAbsent && attach.has_spec()) {
    const auto lease = job.trainers.at(request.peer).lease = std::make_shared<Lease>();
    Task create = Create(job, request, std::move(*attach.mutable_spec()), lease);
    co_return co_await create;
  }
  CO_RETURN_IF_ERROR(CheckMayJoin(job, attach));
  Admit(job, request, /*creator=*/false, attach.spec().optimizer() != v1::NO_OPTIMIZER);
  co_return absl::OkStatus();
}

Task Hold(Job& job, Request request, std::shared_ptr<Lease> lease) {
  if (lease->ended) co_return Withdrawn();
  CO_RETURN_IF_ERROR(job.CheckUsable());
  job.Reply(request, absl::OkStatus());
  co_await Until([&] { return lease->ended; });
  co_return absl::OkStatus();
}

Task Write(Job& job, Request request, Change change, std::shared_ptr<Lease> lease) {
  if (lease->ended) co_return Withdrawn();
  CO_RETURN_IF_ERROR(job.CheckUsable());
  v1::CoordinatorMessage grant;
  grant.mutable_write_grant()->set_already_done(change.Repeats(job.last_change));
  if (grant.write_grant().already_done()) {
    lease->ended = true;
    job.Reply(request, grant);
    co_return absl::OkStatus();
  }
  const Change result = change.After(job.last_change);
  const std::string writer = Quoted(job.trainers.at(request.peer).status.label());
  Task begin = job.BeginChange(
      absl::StrCat(writer,
                   " wrote the weights after gradients were computed; make the same write "
                   "on every rank, or let the others wait for it"));
  CO_RETURN_IF_ERROR(co_await begin);
  const bool granted = !lease->ended;
  lease->writable = granted;
  if (granted) job.Reply(request, grant);
  co_await Until([&] { return lease->ended; });
  if (granted && lease->end_write) {
    job.last_change = result;
    Task complete = CompleteWrite(job, lease);
    co_return co_await complete;
  }
  if (granted && lease->may_have_written) job.MarkDamaged("a write by " + writer + " broke off");
  CO_RETURN_IF_ERROR(co_await job.EndChange());
  co_return granted ? absl::OkStatus() : Withdrawn();
}

absl::Status RequestLease(Job& job, const Request& request, const Message& message) {
  std::shared_ptr<Lease>& lease = job.trainers.at(request.peer).lease;
  if (lease && !lease->ended) return FailedPrecondition("this trainer is holding or writing");
  lease = std::make_shared<Lease>();
  auto done = [lease, reply = job.ReplyIfFailed(request)](const absl::Status& status) {
    lease->ended = true;
    reply(status);
  };
  if (message.has_hold()) {
    job.Enqueue("held", Hold(job, request, lease), std::move(done), request.peer);
  } else {
    const Change change{message.begin_write().model_fingerprint(),
                        message.begin_write().optimizer_fingerprint()};
    job.Enqueue("writing", Write(job, request, change, lease), std::move(done), request.peer);
  }
  return absl::OkStatus();
}

absl::Status EndWrite(Job& job, const Request& request, const Message::EndWrite& end) {
  const std::shared_ptr<Lease>& lease = job.trainers.at(request.peer).lease;
  if (!lease || lease->ended || !lease->writable) return FailedPrecondition("no write was granted");
  RETURN_IF_ERROR(ValidateBufferChanges(job.state.buffers(), end.buffers()));
  if (!end.tensor_steps().empty() && end.tensor_steps_size() != job.spec.tensors_size()) {
    return InvalidArgument("there must be a step count for each tensor, or for none");
  }
  lease->ended = true;
  lease->end_write = end;
  lease->end_request = request;
  return absl::OkStatus();
}

void SendState(Job& job, const Request& request, std::uint32_t rank) {
  v1::CoordinatorMessage message;
  v1::JobState& state = *message.mutable_state() = job.state;
  if (const int count = state.trainer_states_size(); count > 0) {
    state.mutable_trainer_states()->SwapElements(
        0, std::cmp_less(rank, count) ? static_cast<int>(rank) : 0);
    state.mutable_trainer_states()->DeleteSubrange(1, count - 1);
  }
  job.Reply(request, std::move(message));
}

// Returns the status to reply with, or nothing if the reply is sent elsewhere.
std::optional<absl::Status> Dispatch(Job& job, const Request& request, const Message& message) {
  const auto unless_ok = [](const absl::Status& status) {
    return status.ok() ? std::nullopt : std::optional(status);
  };
  Trainer& trainer = job.trainers.at(request.peer);
  if (message.has_detach()) {
    ReleaseRank(job, request.peer, message.detach().in_mid_step(), "detached in mid-step");
    job.Remove(request.peer);
    return absl::OkStatus();
  }
  if (!trainer.attached) return FailedPrecondition("the attach has not been answered yet");
  switch (message.kind_case()) {
    case Message::kClaim:
      RETURN_IF_ERROR(job.CheckLoaded());
      return ClaimRank(job, request.peer, message.claim());
    case Message::kFinish:
      return unless_ok(FinishSlot(job, request, message.finish()));
    case Message::kDiscard:
      return DiscardAttempt(job, request.peer, message.discard());
    case Message::kHold:
    case Message::kBeginWrite:
      return unless_ok(RequestLease(job, request, message));
    case Message::kEndWrite:
      return unless_ok(EndWrite(job, request, message.end_write()));
    case Message::kRelease:
      if (trainer.lease && !std::exchange(trainer.lease->ended, true)) {
        trainer.lease->may_have_written = !message.release().nothing_written();
      }
      return absl::OkStatus();
    case Message::kReadState:
      SendState(job, request, message.read_state().rank());
      return std::nullopt;
    case Message::kSeen:
      trainer.seen_serial = message.seen().serial();
      return absl::OkStatus();
    case Message::kRoutes:
      if (message.ByteSizeLong() > kMiB) return InvalidArgument("the routes are too long");
      *trainer.status.mutable_routes() = message.routes().routes();
      return absl::OkStatus();
    default:
      return InvalidArgument("the request is unknown, or out of place");
  }
}

}  // namespace

void Attach(Job& job, const Request& request, const Message::Attach& attach) {
  job.trainers[request.peer].status.set_label(attach.label());
  job.Enqueue(
      job.presence == Presence::kAbsent ? "creating" : "attaching",
      JoinOrCreate(job, request, attach),
      [&job, request](const absl::Status& status) {
        if (!status.ok()) job.Dismiss(request.peer, status);
      },
      request.peer);
}

void HandleTrainerMessage(Job& job, PeerId peer, const Message& message) {
  const Request request{peer, message.id()};
  const std::optional<absl::Status> status = Dispatch(job, request, message);
  if (status && request.id != 0) job.Reply(request, *status);
}

void HandleTrainerGone(Job& job, PeerId peer) {
  ReleaseRank(job, peer, /*may_have_scattered=*/true, "was lost");
  job.Remove(peer);
}

}  // namespace paramd::server
