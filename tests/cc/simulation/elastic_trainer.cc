// A trainer that leases slots.
#include "tests/cc/simulation/programs.h"
#include "tests/cc/simulation/trainer.h"

namespace paramd::simulation {
namespace {

class ElasticTrainer final : public Trainer {
 public:
  ElasticTrainer(World& world, std::string name, std::uint32_t per_step)
      : Trainer(world, std::move(name)), per_step_(per_step) {}

 private:
  Task Work() override {
    while (!leaving()) CO_RETURN_IF_ERROR(co_await TrySlot());
    co_return absl::OkStatus();
  }

  // A void slot is no error.
  Task TrySlot() {
    recovery_.TakeLostWrite().IgnoreError();
    CO_RETURN_IF_ERROR(recovery_.PrepareLease());
    v1::TrainerMessage request;
    request.mutable_take_slot()->set_per_step(per_step_);
    request.mutable_take_slot()->set_until_step(view().stamp().step() + 1 + world_.dice.Below(8));
    CO_RETURN_IF_ERROR(co_await session().Call(request));
    const v1::CoordinatorMessage::SlotGrant grant = session().reply().slot_grant();
    if (!grant.has_index()) {
      if (world_.Mishap(4)) LeaveSlots();
      co_return absl::OkStatus();
    }
    recovery_.OnLease(grant);
    Batch batch = NewBatch(grant.stamp(), grant.index(), per_step_);
    CO_RETURN_IF_ERROR(co_await Forward(batch));
    if (GivesUp()) co_return absl::OkStatus();
    CO_RETURN_IF_ERROR(co_await Backward(batch));
    if (GivesUp()) co_return absl::OkStatus();
    co_return co_await FinishSlot(batch);
  }

  Task FinishSlot(Batch& batch) {
    v1::TrainerMessage request;
    CO_RETURN_IF_ERROR(co_await PrepareFinish(batch, request));
    const std::uint64_t call = session().Start(request);
    if (world_.Mishap(8)) session().Start(request);  // It must change nothing.
    const absl::Status status = co_await session().Await(call);
    if (absl::IsAborted(status)) {
      world_.journal.Reach("void slot");
      world_.referee.CheckNotApplied(batch, view());
    } else if (!status.ok()) {
      co_return status;
    }
    recovery_.OnLeaseEnded();
    CheckWeights(batch);
    co_return absl::OkStatus();
  }

  // Now and then, as a `break` out of the loop would.
  bool GivesUp() {
    if (!leaving() && !world_.Mishap(60)) return false;
    world_.journal.Reach(recovery_.in_mid_step() ? "slot left in mid-step" : "slot handed back");
    LeaveSlots();
    return true;
  }

  void LeaveSlots() {
    if (const auto message = recovery_.LeaveSlots()) session().Send(*message);
    session().set_in_mid_step(false);
  }

  const std::uint32_t per_step_;
};

}  // namespace

std::unique_ptr<Client> NewElasticTrainer(World& world, std::string name, std::uint32_t per_step) {
  return std::make_unique<ElasticTrainer>(world, std::move(name), per_step);
}

}  // namespace paramd::simulation
