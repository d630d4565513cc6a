// A trainer with a fixed rank.
#include <cmath>
#include <numeric>
#include <optional>

#include "core/edits.h"
#include "tests/cc/simulation/programs.h"
#include "tests/cc/simulation/trainer.h"

namespace paramd::simulation {
namespace {

using namespace std::chrono_literals;
using client::Lag;
using client::Phase;

class Rank final : public Trainer {
 public:
  Rank(World& world, std::string name, std::uint32_t rank, std::uint32_t world_size)
      : Trainer(world, std::move(name), rank), rank_(rank), world_size_(world_size) {}

 private:
  Task Work() override {
    if (!stands_at_) CatchUp();
    ResolveDoubt();
    CO_RETURN_IF_ERROR(co_await Claim());
    // The loop goes on where the outage broke it off, and hears that its slot is void.
    if (recovery_.standing().phase != Phase::kIdle) CO_RETURN_IF_ERROR(co_await Finish());
    while (!leaving()) CO_RETURN_IF_ERROR(co_await TryStep());
    co_return absl::OkStatus();
  }

  // Checks what Recovery has made of a finish that the last session left unanswered.
  void ResolveDoubt() {
    if (!std::exchange(is_in_doubt_, false)) return;
    if (const std::optional<v1::StepOutcome> outcome = recovery_.TakeOutcome()) {
      world_.journal.Reach("in doubt, and committed");
      OnApplied(*outcome);
    } else if (view().stamp().step() <= batch_.stamp.step() + 1) {
      // A view names only the last commit. Later ones mean that others have taken over the rank.
      world_.journal.Reach("in doubt, and void");
      world_.referee.CheckNotApplied(batch_, view());
    }
  }

  Task Claim() {
    v1::TrainerMessage request;
    request.mutable_claim()->set_rank(rank_);
    request.mutable_claim()->set_world_size(world_size_);
    for (bool was_late = false;; was_late = true) {
      CO_RETURN_IF_ERROR(co_await Sleep(0ms, 50ms));
      const absl::Status status = co_await session().Call(request);
      if (status.ok()) recovery_.OnClaimed(was_late);
      if (!absl::IsAborted(status)) co_return status;
    }
  }

  // A void attempt is no error.
  Task TryStep() {
    // Only a loop whose data does not follow from the step may catch up without being told.
    if (recovery_.standing().lag != Lag::kNone && world_.dice.OneIn(2)) CatchUp();
    recovery_.BeginForward();
    do {
      CO_RETURN_IF_ERROR(co_await session().AwaitUsable());
      batch_ = NewBatch(view().stamp(), rank_, world_size_);
      batch_.is_of_rank = true;
      CO_RETURN_IF_ERROR(co_await Forward(batch_));
    } while (!batch_.weights);
    CO_RETURN_IF_ERROR(co_await Backward(batch_));
    if (leaving()) co_return absl::OkStatus();
    if (world_.Mishap(60)) co_return co_await DropGradients();
    absl::Status met;
    if (batch_.HalvesEarly()) {
      met = co_await Meet(v1::TrainerMessage::Meet::SCATTER);
    } else if (world_.dice.OneIn(4)) {
      met = co_await Meet(v1::TrainerMessage::Meet::READ);
    }
    if (met.ok()) co_return co_await Finish();
    co_return GoOnAfter(met);
  }

  Task Meet(v1::TrainerMessage::Meet::Purpose purpose) {
    CO_RETURN_IF_ERROR(co_await session().AwaitUsable());
    CO_RETURN_IF_ERROR(recovery_.PrepareFinish().status());
    CO_RETURN_IF_ERROR(co_await router().Drain());
    v1::TrainerMessage request;
    v1::TrainerMessage::Meet& meet = *request.mutable_meet();
    meet.set_purpose(purpose);
    *meet.mutable_so_far() = batch_.Finish();
    router().CountChunks(batch_, *meet.mutable_so_far());
    meet.mutable_norms()->set_order(2);
    for (TensorId tensor = 0; tensor < kTrainableTensors; ++tensor) {
      *meet.mutable_norms()->add_of() = EditOf({}, tensor);
    }
    const absl::Status status = co_await session().Call(request);
    if (absl::IsAborted(status)) {
      world_.journal.Reach("void meeting");
      co_return recovery_.OnMeetingRefused(status);
    }
    if (status.ok() && purpose == v1::TrainerMessage::Meet::READ) {
      const auto& norms = session().reply().met().norms();
      batch_.norm = std::sqrt(std::inner_product(norms.begin(), norms.end(), norms.begin(), 0.0));
    }
    co_return status;
  }

  // Returns any status but an abort, after which the loop begins its step again.
  absl::Status GoOnAfter(const absl::Status& status) {
    if (!absl::IsAborted(status)) return status;
    session().set_in_mid_step(false);
    CatchUp();
    return absl::OkStatus();
  }

  Task DropGradients() {
    const bool is_alone = world_.dice.OneIn(2);
    world_.journal.Reach(is_alone ? "abandoned slot" : "discarded gradients");
    const absl::StatusOr<std::optional<v1::TrainerMessage>> prepared =
        is_alone ? recovery_.PrepareAbandon() : recovery_.PrepareDiscard();
    if (!prepared.ok()) co_return prepared.status();
    if (const std::optional<v1::TrainerMessage>& request = *prepared) {
      CO_RETURN_IF_ERROR(co_await session().Call(*request));
    }
    is_alone ? recovery_.OnAbandoned() : recovery_.OnDiscarded();
    session().set_in_mid_step(false);
    co_return absl::OkStatus();
  }

  Task Finish() {
    v1::TrainerMessage request;
    absl::Status status = co_await PrepareFinish(batch_, request);
    if (status.ok()) {
      status = co_await AwaitOutcome(request);
    } else if (absl::IsAborted(status)) {
      world_.journal.Reach("slot void before its finish");
    }
    co_return GoOnAfter(status);
  }

  Task AwaitOutcome(const v1::TrainerMessage& request) {
    is_in_doubt_ = true;
    follows_own_state_ = stands_at_ == view().commit().SerializeAsString();
    std::uint64_t call = session().Start(request);
    if (world_.Mishap(8)) {  // The loop repeats its call after an interrupt.
      world_.journal.Reach("repeated finish");
      CO_RETURN_IF_ERROR(co_await Sleep(0ms, 300ms));
      CO_RETURN_IF_ERROR(recovery_.PrepareFinish().status());
      CO_RETURN_IF_ERROR(recovery_.SendFinish());
      call = session().Start(request);
    }
    const absl::Status status = co_await session().Await(call);
    if (!status.ok() && !absl::IsAborted(status)) co_return status;
    is_in_doubt_ = false;
    CheckWeights(batch_);
    if (status.ok()) {
      recovery_.OnCommit(session().reply().outcome());
      OnApplied(session().reply().outcome());
      co_return status;
    }
    world_.journal.Reach("aborted step");
    world_.referee.CheckNotApplied(batch_, view());
    co_return recovery_.OnRefusal(status);
  }

  void OnApplied(const v1::StepOutcome& outcome) {
    world_.referee.CheckApplied(batch_, outcome);
    world_.journal.Expect(Invariant::kTrueReports, follows_own_state_, "batch ", batch_.number,
                          " committed with the trainer's state of another step");
    v1::CommitId commit;
    commit.set_job_id(batch_.stamp.job_id());
    commit.set_attempt(batch_.stamp.attempt());
    stands_at_ = commit.SerializeAsString();
  }

  // Stands for reloading the trainer's schedulers and loaders.
  void CatchUp() {
    stands_at_ = view().commit().SerializeAsString();
    recovery_.OnCaughtUp(view().stamp().step(), view().commit());
  }

  const std::uint32_t rank_;
  const std::uint32_t world_size_;
  Batch batch_;
  bool is_in_doubt_ = false;
  std::optional<std::string> stands_at_;  // The commit that the trainer's own state belongs to.
  bool follows_own_state_ = false;        // The job was at that commit when the finish was sent.
};

}  // namespace

std::unique_ptr<Client> NewRank(World& world, std::string name, std::uint32_t rank,
                                std::uint32_t world_size) {
  return std::make_unique<Rank>(world, std::move(name), rank, world_size);
}

}  // namespace paramd::simulation
