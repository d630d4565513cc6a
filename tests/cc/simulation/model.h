// The job that is trained, and the sequential reference for it.
//
// A batch's gradient is its own number, at the element of its slot, so a sum shows which batches
// went in. Every factor of the update is a power of two, so results are compared bit for bit.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/spec.h"
#include "paramd/v1/session.pb.h"
#include "paramd/v1/shard.pb.h"

namespace paramd::simulation {

inline constexpr const char* kJob = "job";
inline constexpr std::uint32_t kMostSlots = 4;
inline constexpr TensorId kTrainableTensors = 3;
inline constexpr TensorId kTensors = kTrainableTensors + 1;  // The last is frozen.

using Values = std::array<float, kMostSlots>;
using Tensors = std::array<Values, kTensors>;

const v1::JobSpec& Spec();
Tensors InitialWeights();
// What a trainer writes under that stamp.
Tensors WeightsToWrite(const v1::Stamp& stamp);
std::string Show(const Values& values);

// No tensor is large enough to be split, so each is one chunk on one shard.
std::vector<TensorId> TensorsOn(std::uint32_t shard, std::uint32_t shard_count);
void AddRange(v1::FrameHeader& header, TensorId tensor);

// One trainer's one try at one slot.
struct Batch {
  std::uint32_t number = 0;  // Unique in the run, and not 0.
  std::uint32_t slot = 0;
  std::uint32_t slots = 0;
  std::optional<std::uint32_t> scatter_as;  // See SlotGrant.scatter_as.
  std::vector<TensorId> chunks;  // What it scatters. Some tensors may repeat, and some be absent.
  bool overflows = false;
  bool is_of_rank = false;

  v1::Stamp stamp;
  std::optional<Tensors> weights;  // The gathered weights, unless the gather was refused.
  std::optional<double> norm;      // That of all ranks' sums, if the batch has asked for it.

  Values Gradient() const;
  // The step and the slot decide the rest, as they do in a loop that is run again.
  // The tensor in which the batch changes its slot's element, if any.
  std::optional<TensorId> Patched() const;
  // The tensor whose gradient a fixed rank halves, if any.
  std::optional<TensorId> Halved() const;
  // Whether it has the shards halve the sum before the finish.
  bool HalvesEarly() const { return Halved() && stamp.step() % 2 == 0; }
  // The bits that the patch flips.
  Values Patch() const;
  // Returns the batch's Finish, without the chunk counts.
  v1::TrainerMessage::Finish Finish() const;
};

// A state that the job has had. Together they form a tree, in which a restore starts a branch.
struct State {
  // The state after a step of `batches`, in order of slot.
  State AfterStep(std::span<const Batch> batches) const;
  static double NormOfSums(std::span<const Batch> batches);
  // The write replaces the first `count` tensors.
  State AfterWrite(const Tensors& written, TensorId count = kTensors) const;
  bool DescendsFrom(const State& other) const;  // A state also counts as its own descendant.

  std::uint64_t step() const { return last.step(); }
  const Values& values(TensorId tensor, v1::Part part) const {
    return (part == v1::FIRST_MOMENT ? momenta : weights)[tensor];
  }

  const State* parent = nullptr;
  Tensors weights = InitialWeights();
  Tensors momenta{};
  v1::StepOutcome last;
  v1::CommitId commit;
  std::string trainer_state;  // Slot 0's.
};

}  // namespace paramd::simulation
