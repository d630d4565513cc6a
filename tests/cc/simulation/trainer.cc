#include "tests/cc/simulation/trainer.h"

namespace paramd::simulation {

using namespace std::chrono_literals;

Batch Trainer::NewBatch(const v1::Stamp& stamp, std::uint32_t slot, std::uint32_t slots) {
  Batch batch{.number = ++world_.last_batch, .slot = slot, .slots = slots, .stamp = stamp};
  batch.chunks.resize(1 + world_.dice.Below(3));
  for (TensorId& tensor : batch.chunks) tensor = world_.dice.Below(kTrainableTensors);
  batch.overflows = world_.Mishap(40);
  return batch;
}

Task Trainer::Forward(Batch& batch) {
  const std::uint64_t revision = view().revision();
  const absl::Status status = co_await router().Gather(batch.stamp);
  if (!status.ok() && !absl::IsAborted(status)) co_return status;
  // A write starts only once every trainer has been told.
  if (status.ok() && view().revision() == revision) batch.weights = router().gathered();
  co_return co_await Sleep(20ms, 200ms);
}

Task Trainer::Backward(Batch& batch) {
  for (const TensorId tensor : batch.chunks) {
    CO_RETURN_IF_ERROR(co_await session().AwaitUsable());
    const absl::StatusOr<std::optional<client::Recovery::Target>> admitted =
        recovery_.AdmitGradient();
    if (!admitted.ok()) co_return admitted.status();
    session().set_in_mid_step(true);
    if (const std::optional<client::Recovery::Target>& target = *admitted) {
      batch.stamp = target->stamp;
      batch.scatter_as = target->scatter_as;
      router().Scatter(batch, tensor);
    } else {
      world_.journal.Reach("dropped gradient");
    }
    if (world_.Mishap(6)) router().Resend();
    const Duration stall = world_.Mishap(250) ? 2500ms : 0ms;
    CO_RETURN_IF_ERROR(co_await Sleep(stall, stall + 30ms));
  }
  const std::optional<TensorId> patched = batch.Patched();
  if (!patched) co_return absl::OkStatus();
  const absl::Status sent = co_await router().Patch(batch, *patched);
  co_return absl::IsAborted(sent) ? absl::OkStatus() : sent;
}

Task Trainer::PrepareFinish(Batch& batch, v1::TrainerMessage& request) {
  CO_RETURN_IF_ERROR(co_await session().AwaitUsable());
  const absl::StatusOr<client::Recovery::Target> target = recovery_.PrepareFinish();
  if (!target.ok()) co_return target.status();
  CO_RETURN_IF_ERROR(co_await router().Drain());
  CO_RETURN_IF_ERROR(recovery_.SendFinish());
  if (world_.Mishap(6)) router().Resend();  // It races with the seal.
  session().set_in_mid_step(false);
  batch.stamp = target->stamp;
  world_.referee.OnFinish(batch);
  *request.mutable_finish() = batch.Finish();
  if (batch.HalvesEarly()) request.mutable_finish()->clear_edits();
  router().CountChunks(batch, *request.mutable_finish());
  co_return absl::OkStatus();
}

void Trainer::CheckWeights(const Batch& batch) {
  if (batch.weights) world_.referee.CheckRead(batch.stamp, *batch.weights);
}

}  // namespace paramd::simulation
