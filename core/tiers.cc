#include "core/tiers.h"

#include <algorithm>
#include <vector>

#include "core/status.h"
#include "core/text.h"

namespace paramd {
namespace {

std::string DescribeFree(std::uint64_t free, std::uint64_t limit) {
  return absl::StrCat(FormatBytes(free), " of the ", FormatBytes(limit));
}

}  // namespace

absl::StatusOr<Tiers> ChooseTiers(const v1::JobSpec& spec, const Footprint& footprint,
                                  const TierBytes& limit, const TierBytes& reserved) {
  // A daemon may have inherited more than its limit.
  const TierBytes free{limit.gpu - std::min(limit.gpu, reserved.gpu),
                       limit.host - std::min(limit.host, reserved.host)};
  const bool has_gpu = limit.gpu > 0;
  const auto tiers = [&](bool is_offloaded) {
    return has_gpu && !is_offloaded ? std::vector{Tier::kDevice, Tier::kPinnedHost}
                                    : std::vector{Tier::kPinnedHost};
  };
  for (const Tier weights : tiers(spec.offload_weights())) {
    for (const Tier sums : tiers(spec.offload_weights() && spec.offload_optimizer())) {
      for (const Tier state : tiers(spec.offload_optimizer() || sums == Tier::kPinnedHost)) {
        TierBytes bytes;
        (weights == Tier::kDevice ? bytes.gpu : bytes.host) += footprint.weight_bytes;
        (sums == Tier::kDevice ? bytes.gpu : bytes.host) += footprint.sum_bytes;
        (state == Tier::kDevice ? bytes.gpu : bytes.host) += footprint.state_bytes;
        if (bytes.gpu <= free.gpu && bytes.host <= free.host)
          return Tiers{weights, state, sums, bytes};
      }
    }
  }
  if (!has_gpu) {
    return ResourceExhausted("the job needs ", FormatBytes(footprint.total()), " here, but only ",
                             DescribeFree(free.host, limit.host),
                             " limit is free; add shards on more hosts, delete a job or raise "
                             "--memory-limit");
  }
  const auto describe = [](std::uint64_t bytes, const char* what, bool offloaded) {
    return absl::StrCat(FormatBytes(bytes), offloaded ? " of offloaded " : " of ", what);
  };
  return ResourceExhausted(
      "the job needs ", describe(footprint.weight_bytes, "weights", spec.offload_weights()),
      " and ",
      describe(footprint.state_bytes + footprint.sum_bytes, "optimizer state",
               spec.offload_optimizer()),
      " here, but only ", DescribeFree(free.gpu, limit.gpu), " GPU limit and ",
      DescribeFree(free.host, limit.host),
      " host limit are free; add shards on more GPUs or hosts, delete a job, or raise "
      "--gpu-memory-limit or --memory-limit");
}

}  // namespace paramd
