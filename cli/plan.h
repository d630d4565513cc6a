// `paramctl plan`: what a model would reserve on each shard, worked out as the shards would.
#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/json.h"
#include "core/tiers.h"

namespace paramd::cli {

struct PlanOptions {
  std::optional<v1::DType> dtype;  // Default: each tensor's own.
  v1::Optimizer optimizer = v1::ADAM;
  std::uint32_t shards = 1;
  bool offload_weights = false;
  bool offload_optimizer = false;
  TierBytes limit = {std::numeric_limits<std::uint64_t>::max(),
                     std::numeric_limits<std::uint64_t>::max()};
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
};

// Every float32, bfloat16 and float16 tensor of the model counts as trained.
absl::StatusOr<Plan> MakePlan(const std::filesystem::path& model, const PlanOptions& options);

Json ToJson(const Plan& plan);

}  // namespace paramd::cli
