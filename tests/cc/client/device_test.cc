// Streams, allocators and tiers.
#include "tests/cc/client/cluster.h"

namespace paramd::test {
namespace {

using absl::StatusCode;

class Devices : public ClusterTest, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    transport_ = GetParam();
    Start(2);
  }
};

INSTANTIATE_TEST_SUITE_P(All, Devices, testing::ValuesIn(TestTransports()));

// Nothing here waits for the stream until the end, as in a real training loop.
TEST_P(Devices, ATrainerMayRunAheadOfItsStream) {
  const std::unique_ptr<Stream> stream = TestDevice()->NewStream();
  client::JobOptions options = Options();
  std::vector<Buffer>
      pool;  // Stream-ordered: memory is handed out again while work still reads it.
  options.cache_bytes = 0;
  options.allocate = [&](std::size_t bytes) -> absl::StatusOr<Buffer> {
    for (const Buffer& buffer : pool) {
      if (buffer.view.size() == bytes && buffer.owner.use_count() == 1) return buffer;
    }
    return pool.emplace_back(TestDevice()->Allocate(bytes).value());
  };
  const Trainer trainer = Attach(options);
  const Buffer frozen_copy = OnDevice(std::vector<float>(Size(kFrozen)));
  for (int step = 0; step < 3; ++step) {
    if (step > 0) {
      ASSERT_OK(trainer->BeginStep());
    }
    // The gradient is twice the weight, so each step changes the weight's sign.
    const Buffer gradient = OnDevice(std::vector<float>(Size(kLarge)));
    for (const bool first : {true, false}) {
      const View weight = trainer->Fetch(kLarge, stream.get()).value().view;
      stream->Accumulate({{weight.KernelArgument(), kernels::FloatType::kF32,
                           gradient.view.KernelArgument<float>(), Size(kLarge), first}});
    }
    stream->Copy(frozen_copy.view, trainer->Fetch(kFrozen, stream.get()).value().view);
    ASSERT_OK(trainer->Scatter(kLarge, v1::F32, gradient, stream.get()));
    ASSERT_OK(trainer->Step(Report()));
  }
  ASSERT_OK(stream->Record().Wait());
  EXPECT_TRUE(ValuesOf(frozen_copy) == Ramp(Size(kFrozen)));
  EXPECT_TRUE(Sees(trainer, kLarge, -1));
}

TEST_P(Devices, AStepWaitsForTheReadsThatAreQueued) {
  if (!OnGpu()) GTEST_SKIP() << "the host reads at once";
  const std::unique_ptr<Stream> stream = TestDevice()->NewStream();
  const Trainer trainer = Attach();
  const Buffer seen = OnDevice(std::vector<float>(Size(kSmall)));
  ASSERT_OK(trainer->BeginStep());
  ASSERT_OK(Scatter(trainer, kSmall, 3));
  const Buffer weight = trainer->Fetch(kSmall, stream.get()).value();
  stream->Copy(seen.view, weight.view);
  ASSERT_OK(trainer->Step(Report()));
  EXPECT_TRUE(Sees(trainer, kSmall, -2));
  ASSERT_OK(stream->Record().Wait());
  EXPECT_EQ(ValuesOf(seen), Ramp(Size(kSmall)));
}

class Memory : public ClusterTest {};

TEST_F(Memory, ACopyThatOneStreamMayStillReadIsNotRefilledForAnother) {
  transport_ = "grpc";
  Start(1);
  const Trainer trainer = Attach();
  const std::unique_ptr<Stream> slow = TestDevice()->NewStream();
  const std::unique_ptr<Stream> other = TestDevice()->NewStream();
  const Buffer first = trainer->Fetch(kSmall, slow.get()).value();
  EXPECT_EQ(trainer->Fetch(kSmall, slow.get()).value().owner, first.owner);
  EXPECT_NE(trainer->Fetch(kSmall, other.get()).value().owner, first.owner);
}

TEST_F(Memory, MemoryOfAnotherGpuIsRefusedByName) {
  Start(1);
  const Buffer elsewhere{View({DeviceId::Kind::kCuda, 7}, nullptr, Size(kSmall) * sizeof(float))};
  EXPECT_TRUE(Fails(Attach()->Scatter(kSmall, v1::F32, elsewhere), StatusCode::kInvalidArgument,
                    "'t1' is on cuda:7"));
}

TEST_F(Memory, EveryMixOfTiersTrainsAndRestoresAlike) {
  if (!OnGpu()) GTEST_SKIP() << "the host has one tier";
  Start(1);
  spec_ = MakeSpec({{700'001, true, v1::BF16}}, v1::SGD_MOMENTUM);
  client::SlotReport report = Report();
  report.groups[0].set_momentum(0.5);
  for (const int offload : {0, 1, 2, 3}) {
    spec_.set_offload_weights((offload & 1) != 0);
    spec_.set_offload_optimizer((offload & 2) != 0);
    Trainer trainer = Attach();
    const v1::ShardStatus shard = Admin().GetStatus()->shards(0);
    const std::uint64_t host_bytes = std::array{0, 2, 8, 14}.at(offload);
    EXPECT_EQ(shard.reserved_bytes() / Size(0), host_bytes);
    EXPECT_EQ(shard.gpu_reserved_bytes() / Size(0), 14 - host_bytes);

    for (const float gradient : {4.0F, 100.0F, 1.0F}) {
      ASSERT_OK(Scatter(trainer, 0, gradient));
      ASSERT_OK(trainer->Step(report));
      if (gradient == 1) break;
      ASSERT_OK(gradient == 4 ? trainer->Snapshot("a") : trainer->Restore("a"));
    }
    const Buffer master = OnDevice(std::vector<float>(Size(0)));
    ASSERT_OK(trainer->Read({{0, v1::MASTER, v1::F32, master}}));
    EXPECT_TRUE(ValuesOf(master) == Ramp(Size(0), 1 - 4 - 3));
    EXPECT_EQ(ValuesOf<std::uint16_t>(trainer->Fetch(0).value())[0], 0xc0c0);  // -6.
    trainer.reset();
    ASSERT_OK(Admin().DeleteJob("job"));
  }
}

TEST_F(Memory, WhatDoesNotFitTheGpuIsOffloaded) {
  if (!OnGpu()) GTEST_SKIP() << "the host has one tier";
  Start(1, kGiB, /*gpu_memory_limit=*/5 * kMiB);
  client::JobOptions options = Options();
  std::string notices;
  options.patience.notice = [&](const std::string& notice) { notices += notice; };
  const Trainer trainer = Attach(options);
  EXPECT_THAT(notices,
              testing::HasSubstr("does not fit the shards' GPUs, so 2.7 MiB of it is offloaded"));
  const v1::JobStatus job = Admin().GetStatus()->jobs(0);
  EXPECT_EQ(job.gpu_reserved_bytes() / 100'000, 40);
  EXPECT_EQ(job.reserved_bytes() / 100'000, 68);
  ASSERT_OK(Scatter(trainer, kLarge, 3));
  ASSERT_OK(trainer->Step(Report()));
  EXPECT_TRUE(Sees(trainer, kLarge, -2));
}

}  // namespace
}  // namespace paramd::test
