#include "client/connection.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "absl/cleanup/cleanup.h"
#include "client/contents.h"
#include "core/job_files.h"
#include "core/machine.h"
#include "core/protocol.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::client {

Connection::Connection(Admin coordinator, std::shared_ptr<Recovery> recovery,
                       const JobOptions& options)
    : admin_(std::move(coordinator)),
      recovery_(std::move(recovery)),
      session_(admin_, Waiter(options.patience,
                              [this, name = options.name] { return admin_.DescribeWait(name); })) {}

absl::Status Connection::Attach(const JobOptions& options, v1::TrainerMessage::Attach attach) {
  attach.set_protocol(kProtocol);
  attach.set_job(options.name);
  attach.set_label(absl::StrCat(Printable(HostName()), " pid ", getpid()));
  const bool tells_of_spill = !attach.rejoin() && options.rank == 0;
  const bool trains = attach.spec().optimizer() != v1::NO_OPTIMIZER;
  v1::TrainerMessage request;
  *request.mutable_attach() = std::move(attach);
  ASSIGN_OR_RETURN(const v1::CoordinatorMessage reply, session_.Call(std::move(request)));
  const v1::CoordinatorMessage::Attached& attached = reply.attached();
  spec_ = attached.spec();
  creator_ = attached.creator();
  may_be_leftover_ = attached.may_be_leftover();
  lasting_id_ = attached.lasting_id();
  if (tells_of_spill && attached.spilled_bytes() > 0) {
    session_.waiter().Notice(absl::StrCat(
        "job ", Quoted(options.name), " does not fit the shards' GPUs, so ",
        FormatBytes(attached.spilled_bytes()),
        " of it is offloaded to host memory, which makes steps slower; add shards on more GPUs, "
        "or raise their --gpu-memory-limit"));
  }

  std::vector addresses(attached.shard_addresses().begin(), attached.shard_addresses().end());
  // This address is known to reach shard 0, even through a proxy or a forwarded port.
  addresses.at(0) = options.address;
  const Pace pace = options.pace.value_or(
      Pace::For(spec_, options.device->id(), addresses.size(), options.world_size));
  // A client that sends no gradients takes the smallest rings.
  const transport::Caller caller{
      session_.view()->stamp(), options.device,
      [&](const transport::Completion& done) { return session_.waiter().Wait(done); },
      trains ? pace.frame_bytes : 0, admin_.credentials()};
  ASSIGN_OR_RETURN(router_, Router::Connect(spec_, addresses, options.transport, caller, pace));
  // A reader of a job that others train may want little of it, and seldom.
  if (trains || spec_.optimizer() == v1::NO_OPTIMIZER) {
    const char* const node = std::getenv("PARAMD_NODE");
    RETURN_IF_ERROR(router_->UseRelays(
        addresses, {attached.shard_nodes().begin(), attached.shard_nodes().end()},
        node != nullptr ? node : "", options.transport, caller));
  }
  cancel_links_.emplace(session_.end_token(), [this] { router_->Cancel(); });
  const std::size_t cache_bytes = CacheBytes(spec_, options);
  fetcher_ = std::make_unique<Fetcher>(spec_, session_, *router_, clock_, options, cache_bytes);
  slot_ =
      std::make_unique<Slot>(spec_, session_, *router_, *recovery_, clock_, options, cache_bytes,
                             /*state_is_offloaded=*/attached.spilled_bytes() > 0 ||
                                 (spec_.offload_optimizer() && !options.device->id().is_host()));
  AnnounceRoutes();
  return absl::OkStatus();
}

void Connection::AnnounceRoutes() {
  v1::TrainerMessage message;
  std::string reported;
  for (int shard = 0; const v1::Route& route : router_->routes()) {
    *message.mutable_routes()->add_routes() = route;
    const std::string& reason = route.fallback_reason();
    if (!reason.empty() && std::exchange(reported, reason) != reason) {
      session_.waiter().Notice(
          absl::StrCat("using ", route.transport(), " for shard ", shard, ": ", reason));
    }
    ++shard;
  }
  session_.Send(message);
}

absl::Status Connection::Create(const Origin& origin) {
  Inventory uploaded(spec_);
  const Origin::Upload upload = [&](const std::vector<TensorData>& tensors) {
    RETURN_IF_ERROR(uploaded.Add(tensors));
    return session_.waiter().Wait(router_->Write(session_.view()->stamp(), tensors));
  };
  ASSIGN_OR_RETURN(const Contents rest, origin.read(upload));
  RETURN_IF_ERROR(ValidateContents(spec_, rest));
  RETURN_IF_ERROR(upload(rest.tensors));
  for (TensorId tensor = ModelTensorCount(spec_); const auto& file : origin.files) {
    // A failed upload may still be reading, so the memory needs an owner.
    const auto bytes = std::make_shared<std::vector<char>>(file.second.begin(), file.second.end());
    const Buffer memory{View::OfHost(std::span(*bytes)), bytes};
    RETURN_IF_ERROR(upload({{tensor++, v1::WEIGHT, v1::U8, memory}}));
  }
  RETURN_IF_ERROR(uploaded.CheckComplete());
  return EndWrite(rest, uploaded, origin.first_step);
}

absl::Status Connection::ConfirmAttached() {
  v1::TrainerMessage request;
  request.mutable_seen()->set_serial(session_.view()->serial());
  return session_.Call(std::move(request)).status();
}

absl::Status Connection::CheckNotHolding(const char* action) const {
  if (!is_held_here()) return absl::OkStatus();
  return FailedPrecondition("cannot ", action, " while the job is held");
}

absl::StatusOr<v1::StepOutcome> Connection::Step(const SlotReport& report) {
  RETURN_IF_ERROR(CheckNotHolding("finish a step"));
  ASSIGN_OR_RETURN(const Waiter::Turn turn, session_.waiter().Lock(turn_));
  fetcher_->EndStep();
  return slot_->Finish(report);
}

absl::StatusOr<std::optional<SlotTicket>> Connection::NextSlot(
    const v1::TrainerMessage::TakeSlot& terms) {
  ASSIGN_OR_RETURN(std::optional<SlotTicket> ticket, slot_->Lease(terms));
  if (ticket && std::exchange(slot_step_, ticket->step) != ticket->step) fetcher_->EndStep();
  return ticket;
}

absl::StatusOr<bool> Connection::Amend(std::uint64_t step, v1::TrainerMessage::Amend amend) {
  v1::TrainerMessage request;
  *request.mutable_amend() = std::move(amend);
  for (std::uint64_t outdated = 0;;) {
    ASSIGN_OR_RETURN(const JobView view, session_.AwaitUsable(outdated));
    if (view->stamp().step() != step) return false;
    request.mutable_amend()->set_attempt(view->stamp().attempt());
    absl::Status status = session_.Call(request).status();
    if (status.ok()) return true;
    if (!absl::IsAborted(status)) return status;
    outdated = view->serial();
  }
}

absl::Status Connection::WhileHeld(const std::function<absl::Status()>& body) {
  if (is_held_here()) return body();
  ASSIGN_OR_RETURN(const Waiter::Turn turn, session_.waiter().Lock(turn_));
  holder_ = std::this_thread::get_id();
  const absl::Cleanup forget = [&] {
    holder_ = std::thread::id();
    session_.EndHolding();
  };
  absl::Cleanup release = [&] { Release(/*nothing_written=*/true); };
  v1::TrainerMessage hold;
  hold.mutable_hold();
  RETURN_IF_ERROR(session_.Call(std::move(hold)).status());
  RETURN_IF_ERROR(body());
  std::move(release).Cancel();
  // Only the answer proves that the hold lasted: a trainer that stalls is dismissed.
  v1::TrainerMessage done;
  done.mutable_release()->set_nothing_written(true);
  return session_.Call(std::move(done)).status();
}

absl::Status Connection::Read(const std::vector<TensorData>& into) {
  for (const TensorData& data : into) read_bytes_ += data.memory.view.size();
  return WhileHeld([&] {
    return session_.waiter().Wait(router_->Gather(session_.view()->stamp(), into, Event()));
  });
}

absl::Status Connection::ReadAttempt(const std::vector<TensorData>& into) {
  for (const TensorData& data : into) read_bytes_ += data.memory.view.size();
  return slot_->Read(into);
}

absl::StatusOr<v1::JobState> Connection::ReadState(std::uint32_t rank) {
  RETURN_IF_ERROR(session_.AwaitUsable().status());
  v1::TrainerMessage request;
  request.mutable_read_state()->set_rank(rank);
  ASSIGN_OR_RETURN(v1::CoordinatorMessage reply, session_.Call(std::move(request)));
  return std::move(*reply.mutable_state());
}

absl::Status Connection::Write(const Contents& contents) {
  RETURN_IF_ERROR(CheckNotHolding("write"));
  ASSIGN_OR_RETURN(const Waiter::Turn turn, session_.waiter().Lock(turn_));
  Inventory written(spec_);
  RETURN_IF_ERROR(written.Add(contents.tensors));
  bool started = false;
  const absl::Cleanup release = [&] { Release(/*nothing_written=*/!started); };
  v1::TrainerMessage request;
  *request.mutable_begin_write() = Fingerprint(contents);
  ASSIGN_OR_RETURN(const v1::CoordinatorMessage reply, session_.Call(std::move(request)));
  if (reply.write_grant().already_done()) return absl::OkStatus();
  started = true;
  // This wait cannot be interrupted, since half a write would damage the job.
  for (const transport::Completion& part :
       router_->Write(session_.view()->stamp(), contents.tensors)) {
    RETURN_IF_ERROR(part.Wait());
  }
  return EndWrite(contents, written);
}

absl::Status Connection::EndWrite(const Contents& contents, const Inventory& written,
                                  std::uint64_t first_step) {
  v1::TrainerMessage request;
  v1::TrainerMessage::EndWrite& end = *request.mutable_end_write();
  end.mutable_buffers()->Add(contents.buffers.begin(), contents.buffers.end());
  end.mutable_tensor_steps()->Add(contents.tensor_steps.begin(), contents.tensor_steps.end());
  end.set_first_step(first_step);
  end.mutable_states()->Add(written.states().begin(), written.states().end());
  end.set_frozen_unchanged(std::ranges::all_of(contents.tensors, [&](const TensorData& data) {
    return TensorOf(spec_, data.tensor).trainable();
  }));
  return session_.Call(std::move(request)).status();
}

void Connection::Release(bool nothing_written) {
  v1::TrainerMessage message;
  message.mutable_release()->set_nothing_written(nothing_written);
  session_.Send(message);
}

Traffic Connection::traffic() const {
  Traffic traffic = fetcher_->traffic();
  traffic.scattered_bytes = slot_->scattered_bytes();
  traffic.gathered_bytes += read_bytes_;
  return traffic;
}

}  // namespace paramd::client
