#include "client/connection.h"

#include <unistd.h>

#include "absl/cleanup/cleanup.h"
#include "client/contents.h"
#include "core/machine.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::client {

Connection::Connection(Admin coordinator, const JobOptions& options)
    : admin_(std::move(coordinator)),
      session_(admin_, Waiter(options.patience,
                              [this, name = options.name] { return admin_.DescribeWait(name); })) {}

absl::Status Connection::Attach(const JobOptions& options, const v1::JobSpec* wanted,
                                v1::JobSpec& spec) {
  v1::TrainerMessage request;
  v1::TrainerMessage::Attach& attach = *request.mutable_attach();
  attach.set_job(options.name);
  attach.set_resume(options.resume);
  attach.set_label(absl::StrCat(Printable(HostName()), " pid ", getpid()));
  if (wanted != nullptr) *attach.mutable_spec() = *wanted;
  ASSIGN_OR_RETURN(const v1::CoordinatorMessage reply, session_.Call(std::move(request)));
  const v1::CoordinatorMessage::Attached& attached = reply.attached();
  spec = attached.spec();
  creator_ = attached.creator();

  std::vector addresses(attached.shard_addresses().begin(), attached.shard_addresses().end());
  addresses.at(0) = options.address;  // Known to work, whatever lies between.
  const Pace pace = Pace::For(spec, options.device->id(), addresses.size(), options.world_size);
  ASSIGN_OR_RETURN(router_,
                   Router::Connect(spec, addresses, session_.view()->stamp(), options.transport,
                                   options.device, pace, session_.waiter()));
  fetcher_ = std::make_unique<Fetcher>(spec, session_, *router_, options);
  slot_ = std::make_unique<Slot>(session_, *router_, options);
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
      session_.waiter().Notice(absl::StrCat("using grpc for shard ", shard, ": ", reason));
    }
    ++shard;
  }
  session_.Send(message);
}

absl::Status Connection::Create(const Contents& initial) {
  RETURN_IF_ERROR(
      session_.waiter().Wait(router_->Write(session_.view()->stamp(), initial.tensors)));
  return EndWrite(initial);
}

absl::StatusOr<Connection::Turn> Connection::AwaitTurn() {
  Turn turn(turn_, std::defer_lock);
  RETURN_IF_ERROR(session_.waiter().Wait([&](std::chrono::milliseconds longest) {
    return turn.try_lock_for(longest) ? std::optional(absl::OkStatus()) : std::nullopt;
  }));
  return turn;
}

absl::Status Connection::CheckNotHolding(const char* action) const {
  if (holder_ != std::this_thread::get_id()) return absl::OkStatus();
  return FailedPrecondition("cannot ", action, " while the job is held");
}

absl::StatusOr<v1::StepOutcome> Connection::Step(const SlotReport& report) {
  RETURN_IF_ERROR(CheckNotHolding("finish a step"));
  ASSIGN_OR_RETURN(const Turn turn, AwaitTurn());
  fetcher_->EndStep();
  return slot_->Finish(report);
}

absl::Status Connection::WhileHeld(const std::function<absl::Status()>& body) {
  if (holder_ == std::this_thread::get_id()) return body();
  ASSIGN_OR_RETURN(const Turn turn, AwaitTurn());
  holder_ = std::this_thread::get_id();
  const absl::Cleanup release = [&] {
    holder_ = std::thread::id();
    Release(/*nothing_written=*/true);
  };
  v1::TrainerMessage request;
  request.mutable_hold();
  RETURN_IF_ERROR(session_.Call(std::move(request)).status());
  return body();
}

absl::Status Connection::Read(const std::vector<TensorData>& into) {
  for (const TensorData& data : into) read_bytes_ += data.memory.view.size();
  return WhileHeld([&] {
    return session_.waiter().Wait(router_->Gather(session_.view()->stamp(), into, Event()));
  });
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
  ASSIGN_OR_RETURN(const Turn turn, AwaitTurn());
  bool started = false;
  const absl::Cleanup release = [&] { Release(/*nothing_written=*/!started); };
  v1::TrainerMessage request;
  *request.mutable_begin_write() = Fingerprint(contents);
  ASSIGN_OR_RETURN(const v1::CoordinatorMessage reply, session_.Call(std::move(request)));
  if (reply.write_grant().already_done()) return absl::OkStatus();
  started = true;
  // Not interruptible: half a write would damage the job.
  for (const transport::Completion& part :
       router_->Write(session_.view()->stamp(), contents.tensors)) {
    RETURN_IF_ERROR(part.Wait());
  }
  return EndWrite(contents);
}

absl::Status Connection::EndWrite(const Contents& contents) {
  v1::TrainerMessage request;
  v1::TrainerMessage::EndWrite& end = *request.mutable_end_write();
  end.mutable_buffers()->Add(contents.buffers.begin(), contents.buffers.end());
  end.mutable_tensor_steps()->Add(contents.tensor_steps.begin(), contents.tensor_steps.end());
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
