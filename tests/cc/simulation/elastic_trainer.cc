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
    v1::TrainerMessage request;
    request.mutable_take_slot()->set_per_step(per_step_);
    request.mutable_take_slot()->set_until_step(view().stamp().step() + 1 + world_.dice.Below(8));
    CO_RETURN_IF_ERROR(co_await session().Call(request));
    const v1::CoordinatorMessage::SlotGrant grant = session().reply().slot_grant();
    if (!grant.has_index()) {
      if (world_.Mishap(4)) LeaveSlots();
      co_return absl::OkStatus();
    }
    Batch batch = NewBatch(grant.stamp(), grant.index(), per_step_);
    if (grant.has_scatter_as()) batch.scatter_as = grant.scatter_as();
    CO_RETURN_IF_ERROR(co_await Forward(batch));
    if (GivesUp()) co_return absl::OkStatus();
    CO_RETURN_IF_ERROR(co_await Backward(batch));
    if (GivesUp()) co_return absl::OkStatus();
    co_return co_await FinishSlot(batch);
  }

  Task FinishSlot(const Batch& batch) {
    const v1::TrainerMessage request = Finish(batch);
    const std::uint64_t call = session().Start(request);
    if (world_.Mishap(8)) session().Start(request);  // It must change nothing.
    const absl::Status status = co_await session().Await(call);
    if (absl::IsAborted(status)) {
      world_.journal.Reach("void slot");
      world_.referee.CheckNotApplied(batch, view());
    } else if (!status.ok()) {
      co_return status;
    }
    CheckWeights(batch);
    co_return absl::OkStatus();
  }

  // Now and then, as a `break` out of the loop would.
  bool GivesUp() {
    if (!leaving() && !world_.Mishap(60)) return false;
    world_.journal.Reach(session().in_mid_step() ? "slot left in mid-step" : "slot handed back");
    LeaveSlots();
    return true;
  }

  void LeaveSlots() {
    v1::TrainerMessage message;
    message.mutable_leave_slots()->set_in_mid_step(session().in_mid_step());
    session().Send(std::move(message));
    session().set_in_mid_step(false);
  }

  const std::uint32_t per_step_;
};

}  // namespace

std::unique_ptr<Client> NewElasticTrainer(World& world, std::string name, std::uint32_t per_step) {
  return std::make_unique<ElasticTrainer>(world, std::move(name), per_step);
}

}  // namespace paramd::simulation
