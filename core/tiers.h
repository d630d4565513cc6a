// Whether a shard keeps a job's weights and optimizer state on its GPU or in host memory.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "core/device.h"
#include "core/placement.h"

namespace paramd {

struct TierBytes {
  std::uint64_t gpu = 0;
  std::uint64_t host = 0;

  std::uint64_t total() const { return gpu + host; }
  bool operator==(const TierBytes&) const = default;
};

struct Tiers {
  Tier weights = Tier::kPinnedHost;
  Tier state = Tier::kPinnedHost;  // With the masters and the gradient sums.
  TierBytes bytes;
};

// Keeps on the GPU all that fits, and that the spec does not offload; the weights first, since
// trainers read them most. A shard without a GPU has a limit of 0 there. The error has the figures.
absl::StatusOr<Tiers> ChooseTiers(const v1::JobSpec& spec, const Footprint& footprint,
                                  const TierBytes& limit, const TierBytes& reserved = {});

}  // namespace paramd
