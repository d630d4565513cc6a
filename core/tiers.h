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
  Tier state = Tier::kPinnedHost;  // The masters and the moments.
  Tier sums = Tier::kPinnedHost;   // They are on the GPU if the state is.
  TierBytes bytes;
};

// Puts on the GPU whatever fits and is not offloaded by the spec. The weights have priority, since
// trainers read them most, and then the sums, which every micro-batch changes. A spec that
// offloads both the weights and the state offloads the sums too. A shard without a GPU has a GPU
// limit of 0. An error gives the figures.
absl::StatusOr<Tiers> ChooseTiers(const v1::JobSpec& spec, const Footprint& footprint,
                                  const TierBytes& limit, const TierBytes& reserved = {});

}  // namespace paramd
