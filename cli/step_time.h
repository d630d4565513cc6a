// How long a step of full fine-tuning takes over a network. docs/sizing.md has the reasoning.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"

namespace paramd::cli {

struct Training {
  std::uint32_t tokens = 0;  // The tokens in one micro-batch.
  std::uint32_t micro_batches = 1;
  std::uint32_t trainers = 1;
  double tflops = 0;
  double link_gbps = 0;
  std::optional<std::uint64_t> cache_bytes;
  // How many hosts the trainers and the shards are spread over. With 0, each has its own.
  std::uint32_t hosts = 0;
  bool colocated = false;  // There are as many hosts as shards, and as trainers.

  std::uint32_t HostCount(std::uint32_t shards) const { return colocated ? shards : hosts; }
};

struct StepTime {
  double seconds = 0;
  double compute_seconds = 0;  // The step's time if transfers were free.
  // What each trainer moves in a step, summed over all shards. With relays, it is what each host
  // gets from the others and sends them.
  std::uint64_t gathered_bytes = 0;
  std::uint64_t scattered_bytes = 0;
  std::uint64_t standby_bytes = 0;  // The sums that each shard's host sends to standbys in a step.
  std::uint64_t relay_bytes = 0;    // The memory of each host's relays.
};

// `elements` and `bytes` give the size of the trained weights.
absl::StatusOr<StepTime> EstimateStep(std::uint64_t elements, std::uint64_t bytes,
                                      std::uint32_t shards, const Training& training);

}  // namespace paramd::cli
