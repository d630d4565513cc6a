#include "cli/plan.h"

#include <algorithm>
#include <limits>

#include "core/checkpoint.h"
#include "core/dtype.h"
#include "core/status.h"

namespace paramd::cli {
namespace {

absl::StatusOr<std::vector<safetensors::Tensor>> TensorsOf(const std::filesystem::path& model,
                                                           std::uint64_t parameters) {
  if (parameters == 0 && model.empty()) return InvalidArgument("give a MODEL or --parameters");
  if (parameters == 0) {
    auto tensors = ListCheckpoint(model);
    if (!absl::IsUnimplemented(tensors.status())) return tensors;
    return InvalidArgument(tensors.status().message(), "; give --parameters instead");
  }
  return std::vector<safetensors::Tensor>{
      {.name = "all", .dtype = v1::BF16, .shape = {static_cast<std::int64_t>(parameters)}}};
}

absl::StatusOr<v1::JobSpec> SpecOf(const std::filesystem::path& model, const PlanOptions& options) {
  ASSIGN_OR_RETURN(const std::vector<safetensors::Tensor> tensors,
                   TensorsOf(model, options.parameters));
  const bool trains = options.optimizer != v1::NO_OPTIMIZER;
  v1::JobSpec spec;
  spec.set_optimizer(options.optimizer);
  spec.set_group_count(trains ? 1 : 0);
  spec.set_offload_weights(options.offload_weights);
  spec.set_offload_optimizer(options.offload_optimizer);
  for (const safetensors::Tensor& stored : tensors) {
    // Float8 weights are dequantized for training.
    const v1::DType dtype = stored.is_float8 ? v1::BF16 : stored.dtype;
    const bool is_float = FloatTypeOf(dtype).has_value();
    v1::TensorSpec& tensor = *spec.add_tensors();
    tensor.set_name(stored.name);
    tensor.mutable_shape()->Add(stored.shape.begin(), stored.shape.end());
    tensor.set_dtype(is_float ? options.dtype.value_or(dtype) : dtype);
    tensor.set_trainable(is_float && trains);
  }
  RETURN_IF_ERROR(ValidateSpec(spec));
  return spec;
}

// A host limit alone means a shard without a GPU. With an unlimited GPU, it would never apply.
TierBytes LimitsOf(const PlanOptions& options) {
  constexpr std::uint64_t kNone = std::numeric_limits<std::uint64_t>::max();
  return {.gpu = options.gpu_memory_limit_bytes.value_or(options.memory_limit_bytes ? 0 : kNone),
          .host = options.memory_limit_bytes.value_or(kNone)};
}

// A daemon has its shard, a standby and a relay for each other host, and keeps a shard's worth
// free.
std::uint64_t RelayingLimit(const std::vector<Plan::Shard>& shards, std::uint32_t hosts) {
  std::uint64_t most = 0;
  for (const auto& [footprint, tiers] : shards) {
    const std::uint64_t relay = footprint.weight_bytes + footprint.sum_bytes;
    most = std::max(most, tiers.bytes.host + (2 * footprint.total()) + ((hosts - 1) * relay));
  }
  return most;
}

const char* JsonName(Tier tier) { return tier == Tier::kDevice ? "gpu" : "host"; }

}  // namespace

absl::StatusOr<Plan> MakePlan(const std::filesystem::path& model, const PlanOptions& options) {
  ASSIGN_OR_RETURN(const v1::JobSpec spec, SpecOf(model, options));
  Plan plan{.tensors = static_cast<std::uint64_t>(spec.tensors_size())};
  std::uint64_t trainable_bytes = 0;
  for (const v1::TensorSpec& tensor : spec.tensors()) {
    plan.elements += ElementCount(tensor);
    if (!tensor.trainable()) continue;
    plan.trainable_elements += ElementCount(tensor);
    trainable_bytes += ElementCount(tensor) * SizeOf(tensor.dtype());
  }
  if (options.training.tokens > 0) {
    ASSIGN_OR_RETURN(plan.step, EstimateStep(plan.trainable_elements, trainable_bytes,
                                             options.shards, options.training));
  }
  const Placement placement(spec, options.shards);
  for (std::uint32_t shard = 0; shard < options.shards; ++shard) {
    const absl::StatusOr<Tiers> tiers =
        ChooseTiers(spec, placement.footprint(shard), LimitsOf(options));
    RETURN_IF_ERROR(Annotate(tiers.status(), absl::StrCat("it does not fit shard ", shard)));
    plan.shards.push_back({placement.footprint(shard), *tiers});
  }
  if (plan.step && plan.step->relay_bytes > 0) {
    const std::uint32_t hosts = options.training.HostCount(options.shards);
    plan.relaying_limit_bytes = RelayingLimit(plan.shards, hosts);
  }
  return plan;
}

Json ToJson(const Plan& plan) {
  Json shards = Json::array();
  for (const auto& [footprint, tiers] : plan.shards) {
    shards.push_back({{"weight_bytes", footprint.weight_bytes},
                      {"weights_in", JsonName(tiers.weights)},
                      {"state_bytes", footprint.state_bytes + footprint.sum_bytes},
                      {"state_in", JsonName(tiers.state)},
                      {"sums_in", JsonName(tiers.sums)},
                      {"gpu_bytes", tiers.bytes.gpu},
                      {"host_bytes", tiers.bytes.host}});
  }
  Json step;
  if (plan.step) {
    step = {{"seconds", plan.step->seconds},
            {"compute_seconds", plan.step->compute_seconds},
            {"gathered_bytes", plan.step->gathered_bytes},
            {"scattered_bytes", plan.step->scattered_bytes},
            {"standby_bytes", plan.step->standby_bytes},
            {"relay_bytes", plan.step->relay_bytes},
            {"relaying_limit_bytes", plan.relaying_limit_bytes}};
  }
  return {{"tensors", plan.tensors},
          {"elements", plan.elements},
          {"trainable_elements", plan.trainable_elements},
          {"shards", shards},
          {"step", step}};
}

}  // namespace paramd::cli
