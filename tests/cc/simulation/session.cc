#include "tests/cc/simulation/session.h"

#include "core/status.h"

namespace paramd::simulation {

Session::Session(World& world, Process& process)
    : world_(world), process_(process), socket_(world.network.Dial(process, kSessionAddress)) {
  socket_.Listen<v1::CoordinatorMessage>(
      [this](const v1::CoordinatorMessage& message) { Receive(message); },
      [this] { End(Unavailable("lost the coordinator")); });
}

void Session::Receive(const v1::CoordinatorMessage& message) {
  if (message.id() == 0 && message.has_error()) return End(FromProto(message.error()));
  if (message.has_attached()) Beat(std::chrono::milliseconds(message.attached().heartbeat_ms()));
  if (!message.has_view()) {
    replies_[message.id()] = message;
    return;
  }
  view_ = message.view();
  world_.referee.CheckView(view_);
  if (recovery_ != nullptr && ended_.ok()) recovery_->OnView(std::make_shared<v1::JobView>(view_));
  if (!view_.wants_seen()) return;
  v1::TrainerMessage seen;
  seen.mutable_seen()->set_serial(view_.serial());
  Send(std::move(seen));
}

void Session::Beat(Duration interval) {
  if (!ended_.ok()) return;
  v1::TrainerMessage message;
  *message.mutable_heartbeat() = pulse_;
  Send(std::move(message));
  process_.After(interval, [this, interval] { Beat(interval); });
}

std::uint64_t Session::Start(v1::TrainerMessage request) {
  request.set_id(++last_id_);
  Send(std::move(request));
  return last_id_;
}

Task Session::Await(std::uint64_t id) {
  co_await Until([&] { return replies_.contains(id) || !ended_.ok(); });
  const auto found = replies_.extract(id);
  if (!found) co_return ended_;
  reply_ = std::move(found.mapped());
  co_return FromProto(reply_.error());
}

Task Session::Call(v1::TrainerMessage request) { return Await(Start(std::move(request))); }

Task Session::AwaitUsable() const {
  co_await Until([&] { return !view_.writing() || !ended_.ok(); });
  CO_RETURN_IF_ERROR(ended_);
  co_return view_.damage().empty() ? absl::OkStatus() : FailedPrecondition(view_.damage());
}

void Session::End(const absl::Status& reason) {
  ended_.Update(reason);
  socket_.Close();
}

}  // namespace paramd::simulation
