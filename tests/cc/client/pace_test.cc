#include "client/pace.h"

#include <gtest/gtest.h>

#include "core/limits.h"
#include "tests/cc/tensors.h"

namespace paramd::test {
namespace {

client::Pace PaceOf(std::int64_t mebibytes, const char* device, std::size_t shards = 1,
                    std::size_t trainers = 1) {
  const v1::JobSpec spec = MakeSpec({{mebibytes << 19, true, v1::BF16}});
  return client::Pace::For(spec, DeviceId::Parse(device).value(), shards, trainers);
}

TEST(Pace, AGpusBatchGrowsWithTheModelWithinBounds) {
  EXPECT_EQ(PaceOf(1, "cuda:0").batch_bytes, 16 * kMiB);
  EXPECT_EQ(PaceOf(800, "cuda:0").batch_bytes, 50 * kMiB);
  EXPECT_EQ(PaceOf(140'000, "cuda:0").batch_bytes, 256 * kMiB);
  EXPECT_EQ(PaceOf(140'000, "cpu").batch_bytes, PaceOf(1, "cpu").batch_bytes);
}

TEST(Pace, ShardsAndTrainersShareTheRoomForFrames) {
  const std::size_t alone = PaceOf(800, "cuda:0").frame_bytes;
  EXPECT_GT(alone, 50 * kMiB);
  EXPECT_EQ(PaceOf(800, "cuda:0", 4, 1).frame_bytes, alone / 4);
  EXPECT_EQ(PaceOf(800, "cuda:0", 2, 8).frame_bytes, alone / 8);
}

}  // namespace
}  // namespace paramd::test
