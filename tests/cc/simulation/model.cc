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

using Sums = std::array<std::optional<Values>, kTensors>;

Sums SumsOf(std::span<const Batch> batches) {
  Sums sums;
  for (const Batch& batch : batches) {
    for (const TensorId tensor : batch.chunks) {
      Values& sum = sums[tensor] ? *sums[tensor] : sums[tensor].emplace();
      sum[batch.slot] += batch.Gradient()[batch.slot];
    }
  }
  return sums;
}

double NormOf(const Sums& sums) {
  double squares = 0;
  for (const std::optional<Values>& sum : sums) {
    for (const double element : sum.value_or(Values{})) squares += element * element;
  }
  return std::sqrt(squares);
}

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

std::optional<TensorId> Batch::Patched() const {
  if ((stamp.step() + (slot / 2)) % 5 != 2) return std::nullopt;
  return stamp.step() % kTensors;
}

std::optional<TensorId> Batch::Halved() const {
  if (!is_of_rank || stamp.step() % 3 != 1) return std::nullopt;
  return stamp.step() / 3 % kTrainableTensors;
}

// Flipping the sign needs no knowledge of the weight, and shows if it is done twice.
Values Batch::Patch() const {
  Values patch{};
  patch[slot] = -0.0F;
  return patch;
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
  if (const std::optional<TensorId> tensor = Patched()) finish.add_drafts()->set_tensor(*tensor);
  if (const std::optional<TensorId> tensor = Halved()) {
    v1::GradientEdit& edit = *finish.add_edits();
    edit.set_tensor(*tensor);
    edit.set_low(-std::numeric_limits<float>::infinity());
    edit.set_high(std::numeric_limits<float>::infinity());
    edit.set_scale(0.5);
  }
  return finish;
}

double State::NormOfSums(std::span<const Batch> batches) { return NormOf(SumsOf(batches)); }

State State::AfterStep(std::span<const Batch> batches) const {
  Sums sums = SumsOf(batches);
  double norm = NormOf(sums);
  if (const std::optional<TensorId> tensor = batches.front().Halved(); tensor && sums[*tensor]) {
    for (float& element : *sums[*tensor]) element /= 2;
    if (batches.front().HalvesEarly()) norm = NormOf(sums);
  }

  State next = *this;
  next.parent = this;
  next.last.set_step(step() + 1);
  next.last.set_grad_norm(norm / kItemsPerStep);
  next.last.set_skipped(!std::isfinite(norm));
  next.last.set_items(kItemsPerStep);
  next.last.set_lr(kRate);
  next.commit.set_job_id(batches.front().stamp.job_id());
  next.commit.set_attempt(batches.front().stamp.attempt());
  next.trainer_state = batches.front().Finish().trainer_state();
  for (const Batch& batch : batches) {
    if (const auto tensor = batch.Patched()) next.weights[*tensor][batch.slot] *= -1;
  }
  for (TensorId tensor = 0; tensor < kTensors; ++tensor) {
    if (next.last.skipped() || !sums[tensor]) continue;
    for (std::size_t i = 0; i < kMostSlots; ++i) {
      next.momenta[tensor][i] =
          (kMomentum * momenta[tensor][i]) + ((*sums[tensor])[i] / kItemsPerStep);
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
