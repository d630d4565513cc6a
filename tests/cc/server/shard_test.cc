// Commands that no coordinator of this version sends are refused, rather than believed.
#include "server/shard/shard.h"

#include "core/host_device.h"
#include "google/protobuf/text_format.h"
#include "tests/cc/expect.h"
#include "tests/cc/tensors.h"

namespace paramd::server {
namespace {

class BadCommand : public testing::Test {
 protected:
  // One tensor, whose gradient has arrived.
  void SetUp() override {
    ASSERT_OK(Obey(R"(allocate { shard_count: 1 spec { optimizer: SGD group_count: 1
                         tensors { name: "w" shape: 4 dtype: F32 trainable: true } } })"));
    v1::FrameHeader header;
    header.set_dtype(v1::F32);
    header.add_ranges()->set_count(4);
    ASSERT_OK(shard_.Find(0).value()->Scatter(header, gradient_).value().Wait());
  }

  absl::Status Obey(const std::string& text) {
    v1::Command command;
    EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &command));
    return FromProto(shard_.Start(command, {})().error());
  }

  testing::AssertionResult IsRefused(const std::string& text, const std::string& reason) {
    return test::Fails(Obey(text), absl::StatusCode::kInvalidArgument, reason);
  }

  const Buffer gradient_ = test::Share(test::Ramp(4));
  Shard shard_{0, NewHostDevice(), {.host = kMiB}, /*snapshot_bytes=*/0};
};

TEST_F(BadCommand, AllocateNeedsAValidSpecAndShardCount) {
  EXPECT_TRUE(IsRefused(R"(allocate { spec { tensors { name: "w" dtype: F32 } } })", "0 shards"));
  EXPECT_TRUE(
      IsRefused(R"(allocate { shard_count: 4000000000 spec { tensors { name: "w" dtype: F32 } } })",
                "4000000000 shards"));
  EXPECT_TRUE(IsRefused(
      R"(allocate { shard_count: 1 spec { tensors { name: "w" shape: -1 dtype: F32 } } })",
      "negative"));
}

TEST_F(BadCommand, VerifyNeedsAShardCount) {
  EXPECT_TRUE(IsRefused(R"(verify { job: "job" files {} })", "0 shards"));
}

TEST_F(BadCommand, SealNamesEachTensorOnce) {
  EXPECT_TRUE(IsRefused("seal { chunk_counts: 1 tensors: [0, 0] }", "ascending order"));
}

TEST_F(BadCommand, ApplyNeedsEveryGroupAndStepCount) {
  ASSERT_OK(Obey("seal { chunk_counts: 1 tensors: 0 }"));
  EXPECT_TRUE(IsRefused("apply { tensor_steps: 1 }", "1 parameter groups, not 0"));
  EXPECT_TRUE(IsRefused("apply { groups { lr: 1 } }", "no step count"));
  EXPECT_OK(Obey("apply { groups { lr: 1 } tensor_steps: 1 }"));
}

}  // namespace
}  // namespace paramd::server
