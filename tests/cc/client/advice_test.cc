#include "client/advice.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/limits.h"

namespace paramd::client {
namespace {

using testing::HasSubstr;

v1::StepTime OneSecondBeside(void (v1::StepTime::*set_wait)(double), double seconds) {
  v1::StepTime time;
  time.set_computing(1);
  (time.*set_wait)(seconds);
  return time;
}

TEST(Advice, AStepThatMostlyComputesGetsNone) {
  EXPECT_EQ(Advise({}, {}), "");
  EXPECT_EQ(Advise(OneSecondBeside(&v1::StepTime::set_updating, 0.2), {}), "");
}

TEST(Advice, TheCacheIsNamedOnlyWhileALargerOneWouldHelp) {
  const v1::StepTime weights = OneSecondBeside(&v1::StepTime::set_waiting_for_weights, 3);
  const v1::StepTime gradients = OneSecondBeside(&v1::StepTime::set_sending_gradients, 3);
  Circumstances trainer{.model_bytes = 2 * kGiB,
                        .sum_bytes = 4 * kGiB,
                        .cache_bytes = kGiB,
                        .reaches_shards_by_network = true};
  EXPECT_THAT(Advise(weights, trainer),
              HasSubstr("waiting for weights takes 75% of the time: raise cache_bytes"));
  EXPECT_THAT(Advise(weights, trainer), HasSubstr("to 2.0 GiB"));
  trainer.cache_bytes = 2 * kGiB;
  EXPECT_THAT(Advise(weights, trainer), HasSubstr("time: run a shard on this trainer's host"));
  EXPECT_THAT(Advise(gradients, trainer), HasSubstr("to 6.0 GiB"));
  trainer.uses_relays = true;
  EXPECT_THAT(Advise(gradients, trainer), HasSubstr("once a step"));
}

TEST(Advice, TheRemedyFitsTheTrainer) {
  const v1::StepTime others = OneSecondBeside(&v1::StepTime::set_waiting_for_others, 1);
  EXPECT_THAT(Advise(others, {}), HasSubstr("a reader"));
  EXPECT_THAT(Advise(others, {.has_other_ranks = true}), HasSubstr("equal work"));
  EXPECT_THAT(Advise(others, {.is_elastic = true}), HasSubstr("more slots"));
  const v1::StepTime update = OneSecondBeside(&v1::StepTime::set_updating, 1);
  EXPECT_THAT(Advise(update, {}), HasSubstr("add shards"));
  EXPECT_THAT(Advise(update, {.runs_optimizer = true}), HasSubstr("that the shards run"));
  EXPECT_THAT(Advise(update, {.state_is_offloaded = true}), HasSubstr("on the GPUs"));
}

}  // namespace
}  // namespace paramd::client
