#include "tests/cc/simulation/model.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "absl/strings/str_join.h"
#include "core/placement.h"
#include "tests/cc/tensors.h"

namespace paramd::simulation {
namespace {

constexpr std::uint32_t kItemsPerStep = 8;
constexpr float kRate = 2;
constexpr float kMomentum = 0.5;

}  // namespace

const v1::JobSpec& Spec() {
  static const v1::JobSpec spec = [] {
    std::vector<test::TensorPlan> plans(kTensors, {.elements = kMostSlots});
    plans.back().trainable = false;
    return test::MakeSpec(plans, v1::SGD_MOMENTUM);
  }();
  return spec;
}

Tensors InitialWeights() {
  Tensors weights;
  for (float next = 1; Values & tensor : weights) {
    for (float& weight : tensor) weight = next++;
  }
  return weights;
}

Tensors WeightsToWrite(const v1::Stamp& stamp) {
  Tensors weights = InitialWeights();
  for (Values& tensor : weights)
    tensor[0] = static_cast<float>((stamp.job_id() + stamp.version()) % 1000);
  return weights;
}

std::string Show(const Values& values) { return "[" + absl::StrJoin(values, " ") + "]"; }

std::vector<TensorId> TensorsOn(std::uint32_t shard, std::uint32_t shard_count) {
  const Placement placement(Spec(), shard_count);
  std::vector<TensorId> tensors;
  for (const Piece& piece : placement.pieces()) {
    if (piece.shard == shard) tensors.push_back(piece.tensor);
  }
  return tensors;
}

void AddRange(v1::FrameHeader& header, TensorId tensor) {
  v1::Range& range = *header.add_ranges();
  range.set_tensor(tensor);
  range.set_count(kMostSlots);
}

Values Batch::Gradient() const {
  Values gradient{};
  gradient[slot] = overflows ? std::numeric_limits<float>::infinity() : static_cast<float>(number);
  return gradient;
}

v1::TrainerMessage::Finish Batch::Finish() const {
  v1::TrainerMessage::Finish finish;
  finish.set_attempt(stamp.attempt());
  v1::Group& group = *finish.mutable_settings()->add_groups();
  group.set_lr(kRate);
  group.set_momentum(kMomentum);
  finish.mutable_settings()->set_loss_scale(1);
  finish.set_items(slot == 0 ? kItemsPerStep - (slots - 1) : 1);
  for (const TensorId tensor : std::set(chunks.begin(), chunks.end())) finish.add_tensors(tensor);
  finish.set_trainer_state(std::to_string(number));
  return finish;
}

State State::AfterStep(std::span<const Batch> batches) const {
  std::array<std::optional<Values>, kTensors> means;
  for (const Batch& batch : batches) {
    for (const TensorId tensor : batch.chunks) {
      Values& mean = means[tensor] ? *means[tensor] : means[tensor].emplace();
      mean[batch.slot] += batch.Gradient()[batch.slot] / kItemsPerStep;
    }
  }
  double sum_squares = 0;
  for (const std::optional<Values>& mean : means) {
    for (const double element : mean.value_or(Values{})) sum_squares += element * element;
  }

  State next = *this;
  next.parent = this;
  next.last.set_step(step() + 1);
  next.last.set_grad_norm(std::sqrt(sum_squares));
  next.last.set_skipped(!std::isfinite(sum_squares));
  next.last.set_items(kItemsPerStep);
  next.commit.set_job_id(batches.front().stamp.job_id());
  next.commit.set_attempt(batches.front().stamp.attempt());
  next.trainer_state = batches.front().Finish().trainer_state();
  for (TensorId tensor = 0; tensor < kTensors; ++tensor) {
    if (next.last.skipped() || !means[tensor]) continue;
    for (std::size_t i = 0; i < kMostSlots; ++i) {
      next.momenta[tensor][i] = (kMomentum * momenta[tensor][i]) + (*means[tensor])[i];
      next.weights[tensor][i] -= kRate * next.momenta[tensor][i];
    }
  }
  return next;
}

State State::AfterWrite(const Tensors& written, TensorId count) const {
  State next = *this;
  next.parent = this;
  std::copy_n(written.begin(), count, next.weights.begin());
  return next;
}

bool State::DescendsFrom(const State& other) const {
  const State* state = this;
  while (state != nullptr && state != &other) state = state->parent;
  return state != nullptr;
}

}  // namespace paramd::simulation
