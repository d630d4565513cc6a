#include "cli/step_time.h"

#include <algorithm>
#include <vector>

#include "core/limits.h"
#include "core/status.h"

namespace paramd::cli {
namespace {

// A forward or a backward pass, which all trainers make at once.
struct Pass {
  double repeats;
  bool is_backward;
  double gathered_bytes;
  double scattered_bytes;
};

// What one trainer moves if no shard is on its host.
std::vector<Pass> PassesOfTrainer(double weights, double sums, const Training& training) {
  const auto cache = static_cast<double>(training.cache_bytes.value_or(
      DefaultCacheBytes(static_cast<std::uint64_t>(weights), /*free_bytes=*/UINT64_MAX)));
  const double batches = training.micro_batches;
  const double uncached = std::max(0.0, weights - cache);
  // The share of the gradients that a trainer sums before it sends them.
  const double summed =
      batches * weights > sums ? std::clamp((cache - weights) / sums, 0.0, 1.0) : 0;
  const double unsummed = (1 - summed) * weights;
  return {{1, false, weights, 0},
          {batches - 1, false, uncached, 0},
          {batches - 1, true, uncached, unsummed},
          {1, true, uncached, unsummed + (summed * sums)}};
}

// What one host's relays move. Its own shards serve the other hosts just as much.
std::vector<Pass> PassesOfHost(double weights, double sums, double hosts,
                               const Training& training) {
  const double others = 1 - (1 / hosts);
  const double batches = training.micro_batches;
  const bool is_lone = batches * training.trainers == hosts;
  return {{1, false, others * weights, 0},
          {batches - 1, false, 0, 0},
          {batches - 1, true, 0, 0},
          {1, true, 0, others * (is_lone ? weights : sums)}};
}

}  // namespace

absl::StatusOr<StepTime> EstimateStep(std::uint64_t elements, std::uint64_t bytes,
                                      std::uint32_t shards, const Training& training) {
  if (elements == 0) return InvalidArgument("nothing is trained, so there is no step to estimate");
  if (training.colocated && training.trainers != shards) {
    return InvalidArgument("--colocated needs as many trainers as shards, not ", training.trainers,
                           " and ", shards);
  }
  const std::uint32_t hosts = training.HostCount(shards);
  if (hosts > 0 && (shards % hosts != 0 || training.trainers % hosts != 0)) {
    return InvalidArgument(shards, " shards and ", training.trainers,
                           " trainers cannot be spread evenly over ", hosts, " hosts");
  }
  const auto weights = static_cast<double>(bytes);
  const double sums = static_cast<double>(elements) * sizeof(float);
  const double bytes_per_second = training.link_gbps * 1e9 / 8;
  // For each token, a weight costs 2 operations forward and 4 backward.
  const double forward =
      2.0 * static_cast<double>(elements) * training.tokens / (training.tflops * 1e12);
  // The busiest direction of the busiest link sets the pace, and that may be a shard's.
  const double crowding = hosts > 0 ? 1 : std::max(1.0, 1.0 * training.trainers / shards);

  StepTime step;
  for (const Pass& pass : hosts > 0 ? PassesOfHost(weights, sums, hosts, training)
                                    : PassesOfTrainer(weights, sums, training)) {
    const double compute = pass.is_backward ? 2 * forward : forward;
    const double transfer =
        std::max(pass.gathered_bytes, pass.scattered_bytes) * crowding / bytes_per_second;
    step.seconds += pass.repeats * std::max(compute, transfer);
    step.compute_seconds += pass.repeats * compute;
    step.gathered_bytes += static_cast<std::uint64_t>(pass.repeats * pass.gathered_bytes);
    step.scattered_bytes += static_cast<std::uint64_t>(pass.repeats * pass.scattered_bytes);
  }
  if (const std::uint32_t nodes = hosts > 0 ? hosts : shards; nodes > 1) {
    step.standby_bytes = static_cast<std::uint64_t>(sums / nodes);
    step.seconds += sums / nodes / bytes_per_second;
  }
  if (hosts > 0)
    step.relay_bytes = static_cast<std::uint64_t>((weights + sums) * (hosts - 1) / hosts);
  return step;
}

}  // namespace paramd::cli
