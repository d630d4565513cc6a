// The job in tests/data/format-*: what it was created with, and what each step was given. Those
// files never change, so neither may this.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "client/job.h"
#include "core/status.h"
#include "google/protobuf/text_format.h"
#include "tests/cc/tensors.h"

namespace paramd::test::format_1 {

inline constexpr const char* kJob = "Run/1.0";
inline constexpr TensorId kEmbedding = 0;
inline constexpr TensorId kBias = 1;
inline constexpr TensorId kFrozen = 2;

template <typename Message>
Message Parsed(const std::string& text) {
  Message message;
  PARAMD_CHECK(google::protobuf::TextFormat::ParseFromString(text, &message));
  return message;
}

inline v1::JobSpec Spec() {
  return Parsed<v1::JobSpec>(R"(
      tensors { name: "embed.weight" aliases: "head.weight" unexported_names: "head.weight"
                shape: [3, 4] dtype: BF16 trainable: true }
      tensors { name: "norm.bias" shape: 5 dtype: F32 trainable: true group: 1 }
      tensors { name: "base.weight" shape: [2, 3] dtype: F16 }
      optimizer: ADAM group_count: 2
      export_files { key: "config.json" value: "{\"hidden_size\": 4}\n" })");
}

// AdamW and Adam.
inline std::vector<v1::Group> Groups() {
  return {Parsed<v1::Group>(
              "lr: 0.01 beta1: 0.9 beta2: 0.999 eps: 1e-8 weight_decay: 0.1 decoupled_decay: true"),
          Parsed<v1::Group>("lr: 0.05 beta1: 0.8 beta2: 0.95 eps: 1e-6 weight_decay: 0.02")};
}

// The values are multiples of 1/8, which every dtype holds exactly.
inline std::vector<float> Initial(TensorId tensor) {
  std::vector<float> values(ElementCount(TensorOf(Spec(), tensor)));
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = (static_cast<float>(i + (3 * std::size_t{tensor})) - 5) / 8;
  }
  return values;
}

// Steps count from 1. The bias has no gradient in step 2, so the tensors' update counts differ.
inline std::vector<float> Gradient(TensorId tensor, std::uint64_t step) {
  if (tensor == kFrozen || (tensor == kBias && step == 2)) return {};
  std::vector<float> values = Initial(tensor);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = (static_cast<float>(((5 * i) + (3 * step) + tensor) % 11) - 4.5F) / 4;
  }
  return values;
}

inline v1::ModelBuffer BatchCount(std::uint64_t step) {
  auto buffer = Parsed<v1::ModelBuffer>(R"(name: "norm.num_batches_tracked" shape: 1 dtype: I64)");
  const std::uint64_t count = 100 + step;
  buffer.set_data(&count, sizeof(count));
  return buffer;
}

// The state is binary, like a pickle.
inline std::string TrainerState(std::uint64_t step) {
  return absl::StrCat(std::string("\x80\0", 2), "after step ", step);
}

inline absl::StatusOr<v1::StepOutcome> TakeStep(client::Job& trainer) {
  const std::uint64_t step = trainer.step() + 1;
  for (const TensorId tensor : {kEmbedding, kBias}) {
    const std::vector<float> gradient = Gradient(tensor, step);
    if (!gradient.empty()) RETURN_IF_ERROR(trainer.Scatter(tensor, v1::F32, Share(gradient)));
  }
  return trainer.Step({.groups = Groups(),
                       .trainer_state = TrainerState(step),
                       .changed_buffers = {BatchCount(step)}});
}

}  // namespace paramd::test::format_1
