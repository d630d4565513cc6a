#include "client/advice.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/text.h"

namespace paramd::client {
namespace {

constexpr double kNotableShare = 0.2;
constexpr const char* kDoMoreInAStep = "put more samples or micro-batches into a step";

// A cache that holds the weights fetches them once a step. Room for fp32 sums besides sends the
// gradients once too.
std::string ForTraffic(const Circumstances& trainer, std::size_t useful_cache_bytes) {
  if (trainer.uses_relays) {
    return absl::StrCat("they already cross the network once a step, so ", kDoMoreInAStep);
  }
  if (!trainer.reaches_shards_by_network) return "use larger micro-batches";
  if (trainer.cache_bytes < useful_cache_bytes) {
    return absl::StrCat("raise cache_bytes, or paramd-run's --cache, from ",
                        FormatBytes(trainer.cache_bytes), " to ", FormatBytes(useful_cache_bytes),
                        ", or run a shard on this trainer's host");
  }
  return absl::StrCat("run a shard on this trainer's host, or ", kDoMoreInAStep);
}

std::string ForWeights(const Circumstances& trainer) {
  return ForTraffic(trainer, trainer.model_bytes);
}

std::string ForGradients(const Circumstances& trainer) {
  return ForTraffic(trainer, trainer.model_bytes + trainer.sum_bytes);
}

std::string ForOthers(const Circumstances& trainer) {
  if (trainer.is_elastic) return "give a step more slots than it has trainers";
  if (!trainer.has_other_ranks) return "a reader or a snapshot holds up the steps";
  return "give the ranks equal work, or share it out with job.slots()";
}

std::string ForUpdate(const Circumstances& trainer) {
  if (trainer.runs_optimizer) {
    return absl::StrCat("use an optimizer that the shards run, or ", kDoMoreInAStep);
  }
  if (trainer.state_is_offloaded) {
    return absl::StrCat("keep the optimizer's state on the GPUs, or ", kDoMoreInAStep);
  }
  return absl::StrCat("add shards on more cores or GPUs, or ", kDoMoreInAStep);
}

}  // namespace

std::string Advise(const v1::StepTime& time, const Circumstances& trainer) {
  struct Part {
    double seconds;
    const char* name;
    std::string (*remedy)(const Circumstances&);
  };
  const std::array<Part, 4> waits = {{
      {time.waiting_for_weights(), "waiting for weights", ForWeights},
      {time.sending_gradients(), "sending gradients", ForGradients},
      {time.waiting_for_others(), "waiting for others", ForOthers},
      {time.updating(), "the update", ForUpdate},
  }};
  double total = time.computing();
  for (const Part& wait : waits) total += wait.seconds;
  const Part& longest = *std::ranges::max_element(waits, {}, &Part::seconds);
  if (longest.seconds <= kNotableShare * total) return "";
  return absl::StrFormat("%s takes %.0f%% of the time: %s", longest.name,
                         100 * longest.seconds / total, longest.remedy(trainer));
}

}  // namespace paramd::client
