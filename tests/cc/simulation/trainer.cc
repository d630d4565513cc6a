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

Task Trainer::Backward(const Batch& batch) {
  session().set_in_mid_step(true);
  for (const TensorId tensor : batch.chunks) {
    if (view().stamp().attempt() == batch.stamp.attempt()) router().Scatter(batch, tensor);
    if (world_.Mishap(6)) router().Resend();
    const Duration stall = world_.Mishap(250) ? 2500ms : 0ms;
    CO_RETURN_IF_ERROR(co_await Sleep(stall, stall + 30ms));
  }
  CO_RETURN_IF_ERROR(co_await router().Drain());
  co_return co_await session().AwaitUsable();
}

v1::TrainerMessage Trainer::Finish(const Batch& batch) {
  if (world_.Mishap(6)) router().Resend();  // It races with the seal.
  session().set_in_mid_step(false);
  world_.referee.OnFinish(batch);
  v1::TrainerMessage request;
  *request.mutable_finish() = batch.Finish();
  router().CountChunks(batch, *request.mutable_finish());
  return request;
}

void Trainer::CheckWeights(const Batch& batch) {
  if (batch.weights) world_.referee.CheckRead(batch.stamp, *batch.weights);
}

}  // namespace paramd::simulation
