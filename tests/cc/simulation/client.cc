#include "tests/cc/simulation/client.h"

namespace paramd::simulation {

using namespace std::chrono_literals;

Client::Client(World& world, std::string name, bool trains, std::uint32_t rank)
    : world_(world),
      recovery_(kJob, trains, rank),
      process_(world.timeline, std::move(name)),
      life_(Live()) {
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
      status = outage_ = co_await Work();
    }
    if (!absl::IsUnavailable(status)) {
      v1::TrainerMessage detach;
      detach.mutable_detach()->set_in_mid_step(recovery_.in_mid_step());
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
  const client::JobView before = recovery_.view();
  const auto first = std::make_shared<v1::JobView>(view());
  if (outage_.ok()) {
    recovery_.OnView(first);
  } else {
    const absl::Status rollback = recovery_.OnRejoin(first, outage_);
    world_.referee.CheckRejoin(*before, *first, absl::IsAborted(rollback));
  }
  session().Inform(recovery_);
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
