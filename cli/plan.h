// `paramctl plan`: what a model would reserve on each shard, worked out as the shards would, and
// how long its steps would take.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/json.h"
#include "cli/step_time.h"
#include "core/tiers.h"

namespace paramd::cli {

struct PlanOptions {
  std::uint64_t parameters = 0;    // If not 0, a model of this size stands in for the files.
  std::optional<v1::DType> dtype;  // Default: each tensor's own, or BF16 without files.
  v1::Optimizer optimizer = v1::ADAM;
  std::uint32_t shards = 1;
  bool offload_weights = false;
  bool offload_optimizer = false;
  std::optional<std::uint64_t> memory_limit_bytes;
  std::optional<std::uint64_t> gpu_memory_limit_bytes;
  Training training;  // The step time is estimated only if `training.tokens` is set.
};

struct Plan {
  struct Shard {
    Footprint footprint;
    Tiers tiers;
  };

  std::uint64_t tensors = 0;
  std::uint64_t elements = 0;
  std::uint64_t trainable_elements = 0;
  std::vector<Shard> shards;
  std::optional<StepTime> step;
  // The host memory at which each daemon starts all of its relays, or 0 if there are none.
  std::uint64_t relaying_limit_bytes = 0;
};

// Every float32, bfloat16 and float16 tensor of the model counts as trained.
absl::StatusOr<Plan> MakePlan(const std::filesystem::path& model, const PlanOptions& options);

Json ToJson(const Plan& plan);

}  // namespace paramd::cli
