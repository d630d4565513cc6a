#include "tests/cc/simulation/client.h"

namespace paramd::simulation {
namespace {

using namespace std::chrono_literals;

// As client/attachment.cc decides it.
bool LooksRolledBack(const v1::JobView& before, const v1::JobView& after) {
  if (before.unsaved_write() && after.stamp().job_id() != before.stamp().job_id()) return true;
  if (after.stamp().step() != before.stamp().step()) {
    return after.stamp().step() < before.stamp().step();
  }
  return after.commit().job_id() != before.commit().job_id() ||
         after.commit().attempt() != before.commit().attempt();
}

}  // namespace

Client::Client(World& world, std::string name, bool trains)
    : world_(world), process_(world.timeline, std::move(name)), life_(Live()) {
  v1::TrainerMessage::Attach& attach = *attach_.mutable_attach();
  attach.set_job(kJob);
  if (trains) *attach.mutable_spec() = Spec();
  attach.set_resume(true);
  attach.set_label(process_.name());
  attach.set_trainer_id(world.dice.Bits());
  process_.AfterEach([this] {
    if (!life_.Poll()) return;
    world_.journal.Trace(process_.name(), " exits: ", life_.result().ToString());
    process_.Exit();
  });
  process_.After(world.dice.Between(0ms, 50ms), [] {});
}

Task Client::Sleep(Duration least, Duration most) {
  const auto over = std::make_shared<bool>(false);
  process_.After(world_.dice.Between(least, most), [over] { *over = true; });
  co_await Until([&] { return *over; });
  co_return session().ended();
}

Task Client::Live() {
  while (!leaving_) {
    sessions_.emplace_back(world_, process_);
    absl::Status status = co_await Join();
    if (status.ok()) {
      status = co_await Work();
      last_view_ = view();
    }
    if (!absl::IsUnavailable(status)) {
      v1::TrainerMessage detach;
      detach.mutable_detach()->set_in_mid_step(session().in_mid_step());
      session().Send(std::move(detach));
      co_return status;
    }
    session().End(status);
    if (!routers_.empty()) router().Close();
    (co_await Sleep(1ms, 200ms)).IgnoreError();
  }
  co_return absl::OkStatus();
}

Task Client::Join() {
  CO_RETURN_IF_ERROR(co_await session().Call(attach_));
  const v1::CoordinatorMessage::Attached& attached = session().reply().attached();
  routers_.emplace_back(world_, process_, session(), attached);
  if (attached.creator()) CO_RETURN_IF_ERROR(co_await Create());
  attach_.mutable_attach()->set_rejoin(true);
  if (last_view_) {
    world_.referee.CheckRejoin(*last_view_, view(), LooksRolledBack(*last_view_, view()));
  }
  co_return absl::OkStatus();
}

Task Client::Create() {
  Task write = router().Write(view().stamp(), InitialWeights());
  CO_RETURN_IF_ERROR(co_await write);
  v1::TrainerMessage request;
  request.mutable_end_write();
  co_return co_await session().Call(request);
}

}  // namespace paramd::simulation
