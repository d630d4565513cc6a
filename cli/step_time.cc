#include "cli/step_time.h"

#include <algorithm>

#include "core/limits.h"
#include "core/status.h"

namespace paramd::cli {
namespace {

// A forward or a backward pass of one trainer.
struct Pass {
  double repeats;
  double compute_seconds;
  double gathered_bytes;
  double scattered_bytes;
};

// All trainers make the pass at once, and the busiest direction of the busiest link sets the pace.
double TransferSeconds(const Pass& pass, double shards, const Training& training) {
  const double bytes_per_second = training.link_gbps * 1e9 / 8;
  if (training.colocated) {
    // One shard's part stays on the host. The rest shares each direction with what the host's own
    // shard serves to the other trainers.
    return (pass.gathered_bytes + pass.scattered_bytes) * (1 - (1 / shards)) / bytes_per_second;
  }
  const double crowding = std::max(1.0, training.trainers / shards);
  return std::max(pass.gathered_bytes, pass.scattered_bytes) * crowding / bytes_per_second;
}

}  // namespace

absl::StatusOr<StepTime> EstimateStep(std::uint64_t elements, std::uint64_t bytes,
                                      std::uint32_t shards, const Training& training) {
  if (elements == 0) return InvalidArgument("nothing is trained, so there is no step to estimate");
  if (training.colocated && training.trainers != shards) {
    return InvalidArgument("--colocated needs as many trainers as shards, not ", training.trainers,
                           " and ", shards);
  }
  const auto weights = static_cast<double>(bytes);
  const auto cache = static_cast<double>(
      training.cache_bytes.value_or(DefaultCacheBytes(bytes, /*free_bytes=*/UINT64_MAX)));
  const double batches = training.micro_batches;
  const double sums = static_cast<double>(elements) * sizeof(float);
  const double uncached = std::max(0.0, weights - cache);
  // The share of the gradients that a trainer sums before it sends them.
  const double summed =
      batches * weights > sums ? std::clamp((cache - weights) / sums, 0.0, 1.0) : 0;
  const double unsummed = (1 - summed) * weights;
  // For each token, a weight costs 2 operations forward and 4 backward.
  const double forward =
      2.0 * static_cast<double>(elements) * training.tokens / (training.tflops * 1e12);

  StepTime step;
  for (const Pass& pass : {
           Pass{1, forward, weights, 0},
           Pass{batches - 1, forward, uncached, 0},
           Pass{batches - 1, 2 * forward, uncached, unsummed},
           Pass{1, 2 * forward, uncached, unsummed + (summed * sums)},
       }) {
    const double transfer = TransferSeconds(pass, shards, training);
    step.seconds += pass.repeats * std::max(pass.compute_seconds, transfer);
    step.compute_seconds += pass.repeats * pass.compute_seconds;
    step.gathered_bytes += static_cast<std::uint64_t>(pass.repeats * pass.gathered_bytes);
    step.scattered_bytes += static_cast<std::uint64_t>(pass.repeats * pass.scattered_bytes);
  }
  return step;
}

}  // namespace paramd::cli
