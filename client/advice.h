// Says what to change when a trainer spends much of its time waiting.
#pragma once

#include <cstddef>
#include <string>

#include "paramd/v1/admin.pb.h"

namespace paramd::client {

// The facts about a trainer that decide which remedy helps.
struct Circumstances {
  std::size_t model_bytes = 0;
  std::size_t sum_bytes = 0;  // Of all trained tensors in fp32.
  std::size_t cache_bytes = 0;
  bool reaches_shards_by_network = false;  // Without a relay between.
  bool uses_relays = false;
  bool is_elastic = false;
  bool has_other_ranks = false;
  bool runs_optimizer = false;  // Some tensor is updated by the trainers.
  bool state_is_offloaded = false;
};

// Names the longest wait and its remedy. It is empty if no wait takes a fifth of the step.
std::string Advise(const v1::StepTime& time, const Circumstances& trainer);

}  // namespace paramd::client
