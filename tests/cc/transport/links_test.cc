// Choosing a transport, and what is particular to each.
#include <csignal>
#include <cstdlib>

#include "absl/cleanup/cleanup.h"
#include "tests/cc/device/emulated.h"
#include "tests/cc/transport/shard_fixture.h"
#include "transport/nccl/communicator.h"
#include "transport/nccl/nccl_link.h"

namespace paramd::test {
namespace {

using absl::StatusCode;
using testing::HasSubstr;
using transport::Dialer;
using transport::Frame;
using transport::Kind;
namespace nccl = transport::nccl;

using Links = ShardFixture;

TEST_F(Links, AResentFrameCountsOnce) {
  Start({.transport = "grpc", .gpu_shard = OnGpu()});
  Frame frame;
  *frame.header.mutable_stamp() = stamp_;
  frame.header.mutable_scatter()->set_sequence(4);
  frame.header.set_dtype(v1::F32);
  frame.header.add_ranges()->set_tensor(kSmallId);
  frame.header.mutable_ranges(0)->set_count(kSmall);
  frame.payload.Borrow(Share(Ramp(kSmall, 3)));
  for (int stream = 0; stream < 2; ++stream) {
    const Completion done(1);
    const Dialer::Opened opened = NewDialer().Open(Kind::kGrpc, 1).value();
    opened.pipe->Submit(
        {[&](std::uint32_t) { return frame; },
         [=](const absl::StatusOr<Frame>& reply, std::uint32_t) { done.Finish(reply.status()); }});
    ASSERT_OK(done.Wait());
  }
  Step({kSmallId}, {1});
  EXPECT_EQ(Read(kSmallId), Ramp(kSmall, -2));
}

TEST_F(Links, AutoFallsBackToGrpcAndSaysWhy) {
  Start({.transport = "auto", .gpu_trainer = OnGpu()}, /*offered=*/{"cuda-ipc"});
  EXPECT_EQ(link_->route().transport(), "grpc");
  EXPECT_THAT(link_->route().fallback_reason(), HasSubstr("no shm: the shard's --transports"));
  EXPECT_EQ(Read(kSmallId), Ramp(kSmall));
  EXPECT_TRUE(Fails(Connect(address_, "shm", NewCaller()), StatusCode::kFailedPrecondition,
                    "--transports"));
  EXPECT_TRUE(Fails(Connect(address_, "cuda-ipc", NewCaller()),
                    OnGpu() ? StatusCode::kUnimplemented : StatusCode::kInvalidArgument,
                    OnGpu() ? "the shard has no GPU" : "needs a trainer on a GPU"));
}

TEST_F(Links, ARingIsJoinedOnlyByItsTokenAndUsedOnlyWithinItsSlots) {
  Start({.transport = "grpc"});
  const Dialer dialer = NewDialer();
  Dialer::Opened opened = dialer.Open(Kind::kShm, 1).value();
  EXPECT_OK(dialer.Join(opened.offer, 1));
  opened.offer.set_join_token("guess");
  EXPECT_TRUE(Fails(dialer.Join(opened.offer, 1), StatusCode::kNotFound, "token"));
  v1::FrameHeader header;
  *header.mutable_stamp() = stamp_;
  header.set_dtype(v1::F32);
  header.set_ring_slot(4);
  header.mutable_scatter();
  EXPECT_TRUE(Fails(opened.pipe->Ask(header).Wait(), StatusCode::kInvalidArgument, "slot 4"));
  header.mutable_gather();
  EXPECT_TRUE(Fails(opened.pipe->Ask(header).Wait(), StatusCode::kInvalidArgument, "slot 4"));
  header.mutable_move();
  EXPECT_TRUE(
      Fails(opened.pipe->Ask(header).Wait(), StatusCode::kFailedPrecondition, "communicator"));
}

class GpuLinks : public ShardFixture {
 protected:
  void SetUp() override {
    if (!OnGpu()) GTEST_SKIP() << "the test device is the host";
  }

  static Layout OnGpus(const std::string& transport, bool offload = false) {
    return {.transport = transport, .gpu_trainer = true, .gpu_shard = true, .offload = offload};
  }
};

TEST_F(GpuLinks, AutoTakesCudaIpcForWeightsOnTheGpu) {
  Start(OnGpus("auto"));
  EXPECT_EQ(link_->route().transport(), "cuda-ipc");
  EXPECT_EQ(link_->route().fallback_reason(), "");
  EXPECT_EQ(link_->mapped_weights()->memory.view.device(), TestDeviceId());
}

TEST_F(GpuLinks, WithoutPeerAccessAutoTakesAPinnedRingAndSaysWhy) {
  if (!OnEmulatedGpu()) GTEST_SKIP() << "only the emulated GPUs can be made to refuse";
  Start(OnGpus("auto"));
  device_ = OpenGpu(2).value();
  const absl::Cleanup restore = [] { unsetenv("EMULATED_GPU_NO_PEERS"); };
  for (const char* expected : {"cuda-ipc", "shm"}) {
    link_ = Connect(address_, "auto", NewCaller()).value();
    EXPECT_EQ(link_->route().transport(), expected);
    EXPECT_TRUE(Read(kLargeId) == Ramp(kLarge));
    setenv("EMULATED_GPU_NO_PEERS", "1", 1);
  }
  EXPECT_THAT(link_->route().fallback_reason(), HasSubstr("cuda:2 has no peer access"));
}

TEST_F(GpuLinks, NcclLeavesAShardOnTheTrainersGpuToCudaIpc) {
  Start(OnGpus("nccl"), {"cuda-ipc", "nccl"},
        {std::string("NCCL_HOSTID=") + std::getenv("NCCL_HOSTID")});
  if (IsSkipped()) return;
  EXPECT_EQ(link_->route().transport(), "cuda-ipc");
  EXPECT_FALSE(transport::ConnectNccl(NewDialer()).ok());
}

TEST_F(GpuLinks, MappedWeightsOutliveAKilledShardUntilTheWorkOnThemIsDone) {
  Start(OnGpus("cuda-ipc"));
  const Buffer into = OnDevice(std::vector<float>(kLarge));
  const std::unique_ptr<Stream> stream = device_->NewStream();
  stream->Copy(into.view, link_->mapped_weights()->memory.view.Slice(PieceOf(kLargeId)->weight_at,
                                                                     into.view.size()));
  shard_.reset();
  link_.reset();
  ASSERT_OK(stream->Record().Wait());
  EXPECT_TRUE(ValuesOf(into) == Ramp(kLarge));
}

TEST_F(GpuLinks, TheShardSizesAnIpcRingAsTheTrainerAsksWithinBounds) {
  Start(OnGpus("cuda-ipc"));
  transport::Caller caller = NewCaller();
  using Sizes = std::vector<std::pair<std::size_t, std::size_t>>;
  for (const auto& [asked, given] : Sizes{{0, 2}, {SIZE_MAX, 320}, {(41 * kMiB) + 3, 41}}) {
    caller.frame_bytes = asked;
    const Dialer dialer(transport::NewChannel(address_).value(), "the shard", caller);
    EXPECT_EQ(dialer.Open(Kind::kCudaIpc, 1).value().offer.memory().slot_bytes(), given * kMiB);
  }
  link_ = Connect(address_, "cuda-ipc", caller).value();
  Advance(/*attempts=*/1, /*versions=*/1, /*writable=*/true);
  ASSERT_OK(link_->Write(stamp_, v1::WEIGHT, {Whole(kLargeId, Ramp(kLarge, 2))}, {}).Wait());
  Advance(0, 0);
  EXPECT_TRUE(Read(kLargeId) == Ramp(kLarge, 2));
}

TEST_F(GpuLinks, OffloadedWeightsAreMappedButGradientsStayOnTheGpus) {
  Start(OnGpus("auto", /*offload=*/true));
  EXPECT_EQ(link_->route().transport(), "cuda-ipc");
  EXPECT_TRUE(link_->mapped_weights()->memory.view.on_host());
}

TEST_F(GpuLinks, AJobLargerThanTheGpuIsRefusedAndTheOtherGoesOn) {
  Start(OnGpus("cuda-ipc"));
  stamp_.set_job_id(78);
  EXPECT_TRUE(Fails(Allocate(MakeSpec({{std::int64_t{1} << 38, false}})),
                    StatusCode::kResourceExhausted, "cannot allocate 1.0 TiB on cuda:"));
  stamp_.set_job_id(77);
  ASSERT_OK(Scatter(stamp_, {Whole(kSmallId, Ramp(kSmall, 3))}).Wait());
  Step({kSmallId}, {1});
  EXPECT_EQ(Read(kSmallId), Ramp(kSmall, -2));
}

TEST_F(GpuLinks, AStalledShardEndsAnNcclTransferWithinTheDeadline) {
  const absl::Cleanup restore = [] { unsetenv("PARAMD_NCCL_TIMEOUT"); };
  setenv("PARAMD_NCCL_TIMEOUT", "1.25", 1);
  Start(OnGpus("nccl"), {"nccl"}, {"PARAMD_NCCL_TIMEOUT=30"});
  if (IsSkipped()) return;
  shard_->Signal(SIGSTOP);
  // More than NCCL can leave in its own buffers.
  EXPECT_TRUE(Fails(Scatter(stamp_, std::vector(3, Whole(kLargeId, Ramp(kLarge)))).Wait(),
                    StatusCode::kUnavailable, "the shard did not answer over NCCL within 5 s"));
  shard_->Signal(SIGCONT);
  link_ = Connect(address_, "nccl", NewCaller()).value();
  EXPECT_TRUE(Read(kLargeId) == Ramp(kLarge));
}

TEST_F(GpuLinks, AStalledTrainerHoldsUpOtherNcclTransfersOnlyUntilTheDeadline) {
  Start(OnGpus("nccl"), {"nccl"}, {"PARAMD_NCCL_TIMEOUT=5"});
  if (IsSkipped()) return;
  const Dialer::Opened stalled = NewDialer().Open(Kind::kNccl, 1).value();
  const Completion accepted = Accept(*stalled.pipe);
  const auto communicator = nccl::Communicator::Join(stalled.offer.nccl_id(), nccl::Side::kTrainer,
                                                     nccl::AllocateRing(*device_).value(), *device_,
                                                     [] { return absl::OkStatus(); });
  ASSERT_OK(communicator);
  ASSERT_OK(accepted.Wait());
  v1::FrameHeader offer;
  offer.mutable_move()->set_to_shard(true);
  offer.mutable_move()->set_bytes(kMiB);
  const Completion never_sent = stalled.pipe->Ask(offer);
  EXPECT_FALSE(never_sent.Poll(std::chrono::milliseconds(100)));
  EXPECT_TRUE(Read(kLargeId) == Ramp(kLarge));
  EXPECT_TRUE(Fails(never_sent.Wait(), StatusCode::kUnavailable, "the trainer did not answer"));
}

}  // namespace
}  // namespace paramd::test
