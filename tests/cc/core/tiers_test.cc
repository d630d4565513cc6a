#include "core/tiers.h"

#include "tests/cc/expect.h"

namespace paramd {
namespace {

using absl::StatusCode;
using test::Fails;

constexpr Footprint kJob{.weight_bytes = 2, .state_bytes = 12, .sum_bytes = 4};

TierBytes Chosen(TierBytes limit, const v1::JobSpec& spec = {}, TierBytes reserved = {}) {
  return ChooseTiers(spec, kJob, limit, reserved).value().bytes;
}

TEST(Tiers, WhatFitsStaysOnTheGpuAndTheWeightsComeFirst) {
  EXPECT_EQ(Chosen({18, 0}), (TierBytes{18, 0}));
  EXPECT_EQ(Chosen({17, 99}), (TierBytes{6, 12}));
  EXPECT_EQ(Chosen({5, 99}), (TierBytes{2, 16}));
  EXPECT_EQ(Chosen({17, 11}), (TierBytes{16, 2}));
  EXPECT_EQ(Chosen({1, 18}), (TierBytes{0, 18}));
  EXPECT_EQ(Chosen({0, 18}), (TierBytes{0, 18}));
  EXPECT_EQ(Chosen({20, 20}, {}, /*reserved=*/{18, 0}), (TierBytes{2, 16}));
}

TEST(Tiers, WhatIsOffloadedNeverGoesToTheGpu) {
  v1::JobSpec spec;
  spec.set_offload_weights(true);
  EXPECT_EQ(Chosen({99, 99}, spec), (TierBytes{16, 2}));
  spec.set_offload_optimizer(true);
  EXPECT_EQ(Chosen({99, 99}, spec), (TierBytes{0, 18}));
  spec.set_offload_weights(false);
  EXPECT_EQ(Chosen({99, 99}, spec), (TierBytes{6, 12}));
  EXPECT_TRUE(Fails(ChooseTiers(spec, kJob, {99, 20}, {9, 9}), StatusCode::kResourceExhausted,
                    "2 B of weights and 16 B of offloaded optimizer state here, but only 90 B of "
                    "the 99 B GPU limit and 11 B of the 20 B host limit are free"));
}

TEST(DeviceNames, AreTorchs) {
  for (const char* name : {"cpu", "cuda:0", "cuda:12"}) {
    EXPECT_EQ(DeviceId::Parse(name).value().ToString(), name);
  }
  EXPECT_EQ(DeviceId::Parse("cuda").value().ToString(), "cuda:0");
  for (const char* bad :
       {"", "gpu", "cuda:", "cuda:-1", "cuda:1x", "cuda: 1", "cuda:99999999999"}) {
    EXPECT_TRUE(Fails(DeviceId::Parse(bad), StatusCode::kInvalidArgument, "cuda:N")) << bad;
  }
}

}  // namespace
}  // namespace paramd
