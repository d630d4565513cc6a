#include "client/session.h"

#include "core/status.h"
#include "core/worker.h"
#include "grpcpp/channel.h"
#include "paramd/v1/coordinator.grpc.pb.h"
#include "transport/grpc/channel.h"
#include "transport/grpc/successor.h"

namespace paramd::client {

using namespace std::chrono_literals;

// The gRPC stream. Writes go through a thread, so that no caller blocks where it cannot be
// interrupted.
class Session::Wire {
 public:
  explicit Wire(const Admin& coordinator)
      : stub_(coordinator.channel()), stream_(stub_.Session(&context_)) {}

  void Write(const v1::TrainerMessage& message) {
    writer_.Post([this, message] { stream_->Write(message); });
  }

  bool Read(v1::CoordinatorMessage& message) { return stream_->Read(&message); }
  absl::Status Finish() { return transport::FromGrpc(stream_->Finish()); }
  void Cancel() { context_.TryCancel(); }

 private:
  v1::Coordinator::Stub stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::TrainerMessage, v1::CoordinatorMessage>> stream_;
  Worker writer_;
};

Session::Session(const Admin& coordinator, Waiter waiter)
    : waiter_(std::move(waiter)),
      wire_(std::make_unique<Wire>(coordinator)),
      reader_(&Session::Listen, this),
      heart_(&Session::Beat, this),
      watch_(transport::WatchForSuccessor(
          coordinator.channel(), coordinator.address(), coordinator.credentials(),
          [this] { Break(Unavailable("the coordinator has been replaced")); })) {}

Session::~Session() {
  wire_->Cancel();
  reader_.join();
  heart_.join();
}

void Session::Listen() {
  for (v1::CoordinatorMessage message; wire_->Read(message);) Receive(std::exchange(message, {}));
  const absl::Status status = wire_->Finish();
  const bool refused = absl::IsUnimplemented(status) || transport::IsRefusal(status);
  End(refused ? ExplainIfNoCoordinator(status)
              : Unavailable("lost the connection to the coordinator (", status.message(), ")"));
}

void Session::Beat() {
  const MutexLock lock(mutex_);
  while (ended_.ok() && pulse_ == 0ms) pulse_changed_.Wait(mutex_);
  for (; ended_.ok(); pulse_changed_.WaitFor(mutex_, pulse_)) {
    v1::TrainerMessage message;
    message.mutable_heartbeat()->set_transfers(transfers_);
    message.mutable_heartbeat()->set_in_mid_step(in_mid_step_);
    message.mutable_heartbeat()->set_computes_while_holding(computes_while_holding_);
    Send(message);
  }
}

void Session::Send(const v1::TrainerMessage& message) { wire_->Write(message); }

Session::OpenCall Session::Start(v1::TrainerMessage request) {
  OpenCall call;
  const MutexLock lock(mutex_);
  if (ended_.ok()) {
    request.set_id(++last_id_);
    calls_[last_id_] = call;
    Send(request);
  } else {
    call.done.Finish(ended_);
  }
  return call;
}

absl::StatusOr<v1::CoordinatorMessage> Session::Call(v1::TrainerMessage request) {
  const OpenCall call = Start(std::move(request));
  RETURN_IF_ERROR(waiter_.Wait(call.done));
  return std::move(*call.reply);
}

void Session::Detach(bool in_mid_step, const absl::Status& reason) {
  v1::TrainerMessage request;
  request.mutable_detach()->set_in_mid_step(in_mid_step);
  static_cast<void>(Start(std::move(request)).done.Poll(2s));
  Break(reason);
}

void Session::Break(const absl::Status& reason) {
  End(reason);
  wire_->Cancel();
}

absl::Status Session::ended() const {
  const MutexLock lock(mutex_);
  return ended_;
}

void Session::Receive(v1::CoordinatorMessage message) {
  if (message.id() == 0 && message.has_error()) return End(FromProto(message.error()));
  const MutexLock lock(mutex_);
  if (!ended_.ok()) return;
  if (message.has_attached()) {
    pulse_ = std::chrono::milliseconds(message.attached().heartbeat_ms());
    pulse_changed_.NotifyAll();
  }
  if (message.has_summons()) {
    summons_ = message.summons();
    summoned_.NotifyAll();
  } else if (message.has_view()) {
    view_ = std::make_shared<v1::JobView>(message.view());
    if (recovery_ != nullptr) recovery_->OnView(view_);
    changed_.NotifyAll();
    if (!view_->wants_seen()) return;
    v1::TrainerMessage seen;
    seen.mutable_seen()->set_serial(view_->serial());
    if (begun_attempt_) seen.mutable_seen()->set_begun_attempt(*begun_attempt_);
    Send(seen);
  } else if (const auto call = calls_.extract(message.id())) {
    const absl::Status status = FromProto(message.error());
    *call.mapped().reply = std::move(message);
    call.mapped().done.Finish(status);
  }
}

void Session::End(const absl::Status& reason) {
  {
    const MutexLock lock(mutex_);
    ended_.Update(reason);
    for (const auto& [id, call] : std::exchange(calls_, {})) call.done.Finish(ended_);
    changed_.NotifyAll();
    pulse_changed_.NotifyAll();
    summoned_.NotifyAll();
  }
  end_.request_stop();
}

std::optional<v1::CoordinatorMessage::Summons> Session::AwaitSummons() {
  const MutexLock lock(mutex_);
  while (ended_.ok() && !summons_) summoned_.Wait(mutex_);
  return ended_.ok() ? std::exchange(summons_, std::nullopt) : std::nullopt;
}

bool Session::is_summoned() const {
  const MutexLock lock(mutex_);
  return summons_.has_value();
}

JobView Session::view() const {
  const MutexLock lock(mutex_);
  return view_;
}

void Session::Inform(Recovery& recovery, const std::function<void(JobView)>& first) {
  const MutexLock lock(mutex_);
  first(view_);
  recovery_ = &recovery;
}

absl::StatusOr<JobView> Session::AwaitUsable(std::uint64_t newer_than) {
  JobView usable;
  RETURN_IF_ERROR(
      waiter_.Wait([&](std::chrono::milliseconds longest) -> std::optional<absl::Status> {
        const MutexLock lock(mutex_);
        for (const bool may_wait : {true, false}) {
          RETURN_IF_ERROR(ended_);
          if (!view_->writing() && view_->serial() > newer_than) {
            usable = view_;
            return view_->damage().empty() ? absl::OkStatus() : FailedPrecondition(view_->damage());
          }
          if (may_wait) changed_.WaitFor(mutex_, longest);
        }
        return std::nullopt;
      }));
  return usable;
}

absl::Status Session::BeginAttempt() {
  return waiter_.Wait([&](std::chrono::milliseconds longest) -> std::optional<absl::Status> {
    const MutexLock lock(mutex_);
    RETURN_IF_ERROR(ended_);
    if (view_->pausing() && begun_attempt_ != view_->stamp().attempt()) {
      changed_.WaitFor(mutex_, longest);
      return std::nullopt;
    }
    begun_attempt_ = view_->stamp().attempt();
    return absl::OkStatus();
  });
}

absl::Status Session::Explain(const absl::Status& status) {
  if (!absl::IsUnavailable(status)) return status;
  const MutexLock lock(mutex_);
  if (ended_.ok()) changed_.WaitFor(mutex_, 1s);
  return ended_.ok() ? status : ended_;
}

}  // namespace paramd::client
