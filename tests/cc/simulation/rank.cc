// A trainer with a fixed rank.
#include <optional>

#include "tests/cc/simulation/programs.h"
#include "tests/cc/simulation/trainer.h"

namespace paramd::simulation {
namespace {

using namespace std::chrono_literals;

class Rank final : public Trainer {
 public:
  Rank(World& world, std::string name, std::uint32_t rank, std::uint32_t world_size)
      : Trainer(world, std::move(name)), rank_(rank), world_size_(world_size) {}

 private:
  Task Work() override {
    ResolveDoubt();
    CO_RETURN_IF_ERROR(co_await Claim());
    while (!leaving()) CO_RETURN_IF_ERROR(co_await TryStep());
    co_return absl::OkStatus();
  }

  // The first view of a session tells what became of the last one's finish.
  void ResolveDoubt() {
    const std::optional<Batch> batch = std::exchange(unanswered_, std::nullopt);
    if (!batch) return;
    if (view().commit().job_id() == batch->stamp.job_id() &&
        view().commit().attempt() == batch->stamp.attempt()) {
      world_.journal.Reach("in doubt, and committed");
      world_.referee.CheckApplied(*batch, view().last());
    } else if (view().stamp().step() <= batch->stamp.step() + 1) {
      // A view names only the last commit. Later ones mean that others have taken over the rank.
      world_.journal.Reach("in doubt, and void");
      world_.referee.CheckNotApplied(*batch, view());
    }
  }

  Task Claim() {
    v1::TrainerMessage request;
    request.mutable_claim()->set_rank(rank_);
    request.mutable_claim()->set_world_size(world_size_);
    for (;;) {
      CO_RETURN_IF_ERROR(co_await Sleep(0ms, 50ms));
      const absl::Status status = co_await session().Call(request);
      if (!absl::IsAborted(status)) co_return status;
    }
  }

  // A void attempt is no error.
  Task TryStep() {
    CO_RETURN_IF_ERROR(co_await session().AwaitUsable());
    Batch batch = NewBatch(view().stamp(), rank_, world_size_);
    CO_RETURN_IF_ERROR(co_await Forward(batch));
    CO_RETURN_IF_ERROR(co_await session().AwaitUsable());
    if (!batch.weights || view().stamp().version() != batch.stamp.version()) {
      co_return absl::OkStatus();
    }
    batch.stamp = view().stamp();  // Its first scatter decides a batch's attempt.
    CO_RETURN_IF_ERROR(co_await Backward(batch));
    if (leaving()) co_return absl::OkStatus();
    if (world_.Mishap(60)) co_return co_await GiveUp(batch);
    co_return co_await AwaitOutcome(batch);
  }

  Task GiveUp(const Batch& batch) {
    world_.journal.Reach("discarded gradients");
    v1::TrainerMessage request;
    request.mutable_discard()->set_attempt(batch.stamp.attempt());
    CO_RETURN_IF_ERROR(co_await session().Call(request));
    session().set_in_mid_step(false);
    co_return absl::OkStatus();
  }

  Task AwaitOutcome(const Batch& batch) {
    unanswered_ = batch;
    const v1::TrainerMessage request = Finish(batch);
    std::uint64_t call = session().Start(request);
    if (world_.Mishap(8)) {  // As after an interrupt.
      world_.journal.Reach("repeated finish");
      CO_RETURN_IF_ERROR(co_await Sleep(0ms, 300ms));
      call = session().Start(request);
    }
    const absl::Status status = co_await session().Await(call);
    if (status.ok()) {
      world_.referee.CheckApplied(batch, session().reply().outcome());
    } else if (absl::IsAborted(status)) {
      world_.journal.Reach("aborted step");
      world_.referee.CheckNotApplied(batch, view());
    } else {
      co_return status;
    }
    CheckWeights(batch);
    unanswered_.reset();
    co_return absl::OkStatus();
  }

  const std::uint32_t rank_;
  const std::uint32_t world_size_;
  std::optional<Batch> unanswered_;
};

}  // namespace

std::unique_ptr<Client> NewRank(World& world, std::string name, std::uint32_t rank,
                                std::uint32_t world_size) {
  return std::make_unique<Rank>(world, std::move(name), rank, world_size);
}

}  // namespace paramd::simulation
