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
  bool colocated = false;  // Each trainer shares a host with one shard.
};

struct StepTime {
  double seconds = 0;
  double compute_seconds = 0;  // The step's time if transfers were free.
  // What each trainer moves in a step, summed over all shards.
  std::uint64_t gathered_bytes = 0;
  std::uint64_t scattered_bytes = 0;
};

// `elements` and `bytes` give the size of the trained weights.
absl::StatusOr<StepTime> EstimateStep(std::uint64_t elements, std::uint64_t bytes,
                                      std::uint32_t shards, const Training& training);

}  // namespace paramd::cli
