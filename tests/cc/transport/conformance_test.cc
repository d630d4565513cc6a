// What every transport must do, against a real shard behind a real gRPC server. The test plays the
// coordinator.
#include <limits>

#include "core/host_device.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "server/shard/shard.h"
#include "tests/cc/expect.h"
#include "tests/cc/tensors.h"
#include "transport/grpc/channel.h"
#include "transport/grpc/grpc_link.h"
#include "transport/service.h"

namespace paramd::transport {
namespace {

using namespace std::chrono_literals;
using absl::StatusCode;
using test::Fails;
using test::Floats;
using test::Ramp;
using test::Share;

// More than the upload window, and not a whole number of chunks.
constexpr std::size_t kLarge = (11 * kChunkElements) + 13;
constexpr std::size_t kSmall = 7;
constexpr TensorId kLargeId = 0;
constexpr TensorId kSmallId = 1;
constexpr TensorId kFrozenId = 2;
constexpr TensorId kHalfId = 3;

absl::Status Block(const Completion& completion) { return completion.Wait(); }

class ShardFixture : public testing::Test {
 protected:
  void Start(const std::string& transport, bool allow_shm = true) {
    service_ = NewShardService(shard_, allow_shm);
    grpc::ServerBuilder builder;
    ConfigureServer(builder);
    int port = 0;
    builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
    builder.RegisterService(service_.get());
    server_ = builder.BuildAndStart();
    address_ = absl::StrCat("127.0.0.1:", port);

    stamp_.set_job_id(77);
    v1::Command allocate;
    *allocate.mutable_allocate()->mutable_spec() = spec_;
    allocate.mutable_allocate()->set_shard_count(1);
    ASSERT_OK(Run(allocate));
    absl::StatusOr<std::unique_ptr<Link>> link = Connect(address_, stamp_, transport, Block);
    ASSERT_OK(link);
    link_ = *std::move(link);

    Advance(/*attempts=*/1, /*versions=*/1, /*writable=*/true);
    ASSERT_OK(link_
                  ->Write(stamp_, v1::WEIGHT,
                          {Whole(kLargeId, Ramp(kLarge)), Whole(kSmallId, Ramp(kSmall)),
                           Whole(kFrozenId, Ramp(kSmall))},
                          {})
                  .Wait());
    Advance(0, 0);
  }

  void TearDown() override { Stop(); }

  void Stop() { server_->Shutdown(std::chrono::system_clock::now()); }

  absl::Status Run(v1::Command command) {
    *command.mutable_stamp() = stamp_;
    answer_ = shard_.Execute(command, "");
    return FromProto(answer_.error());
  }

  v1::Stamp Ahead(std::uint64_t attempts, std::uint64_t versions) const {
    v1::Stamp stamp = stamp_;
    stamp.set_attempt(stamp.attempt() + attempts);
    stamp.set_version(stamp.version() + versions);
    return stamp;
  }

  void Advance(std::uint64_t attempts, std::uint64_t versions, bool writable = false) {
    stamp_ = Ahead(attempts, versions);
    v1::Command command;
    command.mutable_advance()->set_writable(writable);
    ASSERT_OK(Run(command));
  }

  absl::Status Seal(const std::vector<TensorId>& tensors,
                    const std::vector<std::uint64_t>& chunks) {
    v1::Command seal;
    seal.mutable_seal()->mutable_tensors()->Add(tensors.begin(), tensors.end());
    seal.mutable_seal()->mutable_chunk_counts()->Add(chunks.begin(), chunks.end());
    return Run(seal);
  }

  // Subtracts the sums from the weights.
  void Step(const std::vector<TensorId>& tensors, const std::vector<std::uint64_t>& chunks) {
    ASSERT_OK(Seal(tensors, chunks));
    v1::Command apply;
    *apply.mutable_apply()->add_groups() = test::Rate(1);
    apply.mutable_apply()->set_gradient_scale(1);
    apply.mutable_apply()->mutable_tensor_steps()->Resize(static_cast<int>(tensors.size()), 1);
    stamp_ = Ahead(1, 1);
    ASSERT_OK(Run(apply));
  }

  Transfer Whole(TensorId tensor, std::vector<float> values) const {
    return {placement_.Find(tensor, 0), v1::F32, Share(std::move(values))};
  }

  Completion Scatter(const v1::Stamp& stamp, std::vector<Transfer> gradients,
                     std::uint32_t slot = 0) {
    return link_->Scatter(stamp, slot, std::move(gradients), {});
  }

  std::vector<float> Read(TensorId tensor, v1::Part part = v1::WEIGHT) {
    const Transfer into = Whole(tensor, std::vector<float>(placement_.Find(tensor, 0)->count));
    EXPECT_OK(link_->Gather(stamp_, part, {into}, {}).Wait());
    return Floats(into.memory);
  }

  const v1::JobSpec spec_ =
      test::MakeSpec({{kLarge}, {kSmall}, {kSmall, false}, {2, true, v1::BF16}});
  const Placement placement_{spec_, 1};
  server::Shard shard_{0, NewHostDevice(2), kGiB};
  std::unique_ptr<grpc::Service> service_;
  std::unique_ptr<grpc::Server> server_;
  std::string address_;
  v1::Stamp stamp_;
  v1::ShardMessage::Answer answer_;
  std::unique_ptr<Link> link_;
};

class Conformance : public ShardFixture, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    Start(GetParam());
    ASSERT_EQ(link_->route().transport(), GetParam());
  }
};

INSTANTIATE_TEST_SUITE_P(Transports, Conformance, testing::Values("grpc", "shm"),
                         [](const auto& test) { return test.param; });

TEST_P(Conformance, WhatIsWrittenIsGathered) {
  EXPECT_TRUE(Read(kLargeId) == Ramp(kLarge));
  EXPECT_EQ(Read(kSmallId), Ramp(kSmall));
  EXPECT_EQ(Read(kFrozenId), Ramp(kSmall));
}

TEST_P(Conformance, ASixteenBitWeightIsItsMasterRounded) {
  Advance(1, 1, /*writable=*/true);
  ASSERT_OK(link_->Write(stamp_, v1::WEIGHT, {Whole(kHalfId, {1.001F, -2})}, {}).Wait());
  Advance(0, 0);
  EXPECT_EQ(Read(kHalfId, v1::MASTER), std::vector<float>({1.001F, -2}));
  const Transfer half{placement_.Find(kHalfId, 0), v1::BF16, Share<std::uint16_t>({0, 0})};
  ASSERT_OK(link_->Gather(stamp_, v1::WEIGHT, {half}, {}).Wait());
  const auto* bits = half.memory.view.KernelArgument<std::uint16_t>();
  EXPECT_EQ(std::vector(bits, bits + 2), std::vector<std::uint16_t>({0x3f80, 0xc000}));
}

TEST_P(Conformance, GradientsSumOverSlotsCallsAndDtypes) {
  const Completion first = Scatter(stamp_, {Whole(kLargeId, Ramp(kLarge, 2))}, 0);
  const Transfer ones{placement_.Find(kSmallId, 0), v1::BF16,
                      Share(std::vector<std::uint16_t>(kSmall, 0x3f80))};
  ASSERT_OK(Scatter(stamp_,
                    {ones, Whole(kSmallId, Ramp(kSmall)), Whole(kSmallId, Ramp(kSmall, 0)),
                     Whole(kLargeId, Ramp(kLarge, 3))},
                    1)
                .Wait());
  ASSERT_OK(first.Wait());
  Step({kLargeId, kSmallId}, {12, 15});
  EXPECT_TRUE(Read(kLargeId) == Ramp(kLarge, -4));
  EXPECT_EQ(Read(kSmallId), std::vector<float>(kSmall, -1));
}

TEST_P(Conformance, TheSealAnswersWithTheSumOfSquares) {
  ASSERT_OK(Scatter(stamp_, {Whole(kSmallId, Ramp(kSmall))}).Wait());
  ASSERT_OK(Seal({kSmallId}, {1}));
  EXPECT_EQ(answer_.sum_squares(), 140);
  EXPECT_TRUE(Fails(Scatter(stamp_, {Whole(kSmallId, Ramp(kSmall))}).Wait(), StatusCode::kAborted,
                    "is over"));
}

TEST_P(Conformance, AVoidAttemptLeavesNothingInTheSums) {
  const v1::Stamp old = stamp_;
  const std::vector<float> poison(kSmall, std::numeric_limits<float>::quiet_NaN());
  ASSERT_OK(Scatter(old, {Whole(kSmallId, poison)}).Wait());
  Advance(1, 0);
  EXPECT_TRUE(Fails(Scatter(old, {Whole(kSmallId, poison)}).Wait(), StatusCode::kAborted, "over"));
  ASSERT_OK(Scatter(stamp_, {Whole(kSmallId, Ramp(kSmall, 3))}).Wait());
  Step({kSmallId}, {1});
  EXPECT_EQ(Read(kSmallId), Ramp(kSmall, -2));
}

TEST_P(Conformance, AReadOfAnOldVersionPassesOnlyWhereNothingChanged) {
  const v1::Stamp old = stamp_;
  ASSERT_OK(Scatter(stamp_, {Whole(kSmallId, Ramp(kSmall))}).Wait());
  Step({kSmallId}, {1});
  EXPECT_TRUE(Fails(link_->Gather(old, v1::WEIGHT, {Whole(kSmallId, Ramp(kSmall))}, {}).Wait(),
                    StatusCode::kAborted, "'t1' has changed"));
  EXPECT_TRUE(Fails(link_->Confirm(old, {placement_.Find(kSmallId, 0)}).Wait(),
                    StatusCode::kAborted, "'t1' has changed"));
  EXPECT_OK(link_->Confirm(old, {placement_.Find(kFrozenId, 0)}).Wait());
}

TEST_P(Conformance, EarlyRequestsWaitForTheirStamp) {
  const Transfer into = Whole(kSmallId, std::vector<float>(kSmall));
  ASSERT_OK(Scatter(stamp_, {Whole(kSmallId, Ramp(kSmall, 3))}).Wait());
  const Completion gather = link_->Gather(Ahead(1, 1), v1::WEIGHT, {into}, {});
  const Completion scatter = Scatter(Ahead(1, 1), {Whole(kLargeId, Ramp(kLarge))});
  EXPECT_FALSE(gather.Poll(50ms) || scatter.Poll());
  Step({kSmallId}, {1});
  ASSERT_OK(gather.Wait());
  EXPECT_EQ(Floats(into.memory), Ramp(kSmall, -2));
  ASSERT_OK(scatter.Wait());
  EXPECT_OK(Seal({kLargeId}, {12}));
}

TEST_P(Conformance, AnotherEpochOrAnUngrantedWriteChangesNothing) {
  v1::Stamp foreign = stamp_;
  foreign.mutable_epoch()->set_id(5);
  EXPECT_TRUE(Fails(Scatter(foreign, {Whole(kSmallId, Ramp(kSmall))}).Wait(), StatusCode::kAborted,
                    "another job or epoch"));
  EXPECT_TRUE(Fails(link_->Write(stamp_, v1::WEIGHT, {Whole(kSmallId, Ramp(kSmall, 9))}, {}).Wait(),
                    StatusCode::kAborted, "no write was granted"));
  EXPECT_OK(Seal({}, {0}));
  EXPECT_EQ(Read(kSmallId), Ramp(kSmall));
}

TEST_P(Conformance, ABadRangeRefusesItsWholeFrame) {
  const auto with = [&](const Piece& piece) {
    const Transfer bad{&piece, v1::F32, Share(Ramp(piece.count))};
    return Scatter(stamp_, {Whole(kSmallId, Ramp(kSmall)), bad}).Wait();
  };
  constexpr StatusCode kInvalid = StatusCode::kInvalidArgument;
  EXPECT_TRUE(Fails(with({.tensor = 9, .count = 1}), kInvalid, "there is no tensor 9"));
  EXPECT_TRUE(Fails(with({.tensor = kSmallId, .count = 8}), kInvalid, "7 elements of 't1'"));
  EXPECT_TRUE(Fails(with({.tensor = kSmallId, .offset = ~0ULL, .count = 2}), kInvalid, "'t1'"));
  EXPECT_TRUE(Fails(with({.tensor = kLargeId, .offset = 1, .count = 2}), kInvalid, "whole chunk"));
  EXPECT_TRUE(Fails(with({.tensor = kFrozenId, .count = kSmall}), kInvalid, "'t2' is frozen"));
  EXPECT_OK(Seal({}, {0}));
}

TEST_P(Conformance, TheSealNoticesMissingAndUnreportedGradients) {
  ASSERT_OK(Scatter(stamp_, {Whole(kSmallId, Ramp(kSmall))}).Wait());
  EXPECT_TRUE(Fails(Seal({kSmallId}, {2}), StatusCode::kDataLoss, "sent 2 chunks, but 1 arrived"));
  EXPECT_TRUE(Fails(Seal({kLargeId, kSmallId}, {1}), StatusCode::kDataLoss, "'t0' is incomplete"));
  EXPECT_TRUE(Fails(Seal({}, {1}), StatusCode::kDataLoss, "no slot reported"));
}

TEST_P(Conformance, MemoryIsTouchedOnlyAfterItsEventAndThenLetGo) {
  const std::unique_ptr<Stream> stream = NewHostDevice()->NewStream();
  const Buffer produced = Share(Ramp(kSmall, 3));
  Transfer gradient = Whole(kSmallId, std::vector<float>(kSmall));
  const std::weak_ptr<const void> alive = gradient.memory.owner;
  stream->Copy(gradient.memory.view, produced.view);
  ASSERT_OK(link_->Scatter(stamp_, 0, {std::exchange(gradient, {})}, stream->Record()).Wait());
  Step({kSmallId}, {1});

  const Transfer into = Whole(kSmallId, std::vector<float>(kSmall));
  stream->Copy(into.memory.view, produced.view);  // The memory's previous use.
  ASSERT_OK(link_->Gather(stamp_, v1::WEIGHT, {into}, stream->Record()).Wait());
  stream->Record().Wait();
  EXPECT_EQ(Floats(into.memory), Ramp(kSmall, -2));
  link_.reset();
  EXPECT_TRUE(alive.expired());
}

TEST_P(Conformance, ALostShardFailsWaitingAndLaterCalls) {
  const Completion waiting = link_->Confirm(Ahead(1, 1), {placement_.Find(kSmallId, 0)});
  Stop();
  EXPECT_TRUE(Fails(waiting.Wait(), StatusCode::kUnavailable, address_));
  EXPECT_TRUE(Fails(Scatter(stamp_, {Whole(kLargeId, Ramp(kLarge))}).Wait(),
                    StatusCode::kUnavailable, address_));
}

TEST_P(Conformance, ADroppedJobFailsWaitingCalls) {
  const Completion waiting = link_->Confirm(Ahead(1, 1), {placement_.Find(kSmallId, 0)});
  shard_.DropAll();
  EXPECT_TRUE(Fails(waiting.Wait(), StatusCode::kUnavailable, "job"));
}

TEST_F(ShardFixture, AResentFrameCountsOnce) {
  Start("grpc");
  const absl::StatusOr<Pipes> pipes = OpenPipes(address_, stamp_, Block);
  ASSERT_OK(pipes);
  Frame frame;
  *frame.header.mutable_stamp() = stamp_;
  frame.header.mutable_scatter()->set_sequence(4);
  frame.header.set_dtype(v1::F32);
  frame.header.add_ranges()->set_tensor(kSmallId);
  frame.header.mutable_ranges(0)->set_count(kSmall);
  frame.payload.Borrow(Share(Ramp(kSmall, 3)));
  const Completion both(2);
  for (Pipe* pipe : {pipes->up.get(), pipes->down.get()}) {
    pipe->Submit({[&](std::uint32_t) { return frame; },
                  [&](const absl::StatusOr<Frame>& reply) { both.Finish(reply.status()); }});
  }
  ASSERT_OK(both.Wait());
  Step({kSmallId}, {1});
  EXPECT_EQ(Read(kSmallId), Ramp(kSmall, -2));
}

TEST_F(ShardFixture, WithoutShmAutoFallsBackAndSaysWhy) {
  Start("auto", /*allow_shm=*/false);
  EXPECT_EQ(link_->route().transport(), "grpc");
  EXPECT_THAT(link_->route().fallback_reason(), testing::HasSubstr("--transports"));
  EXPECT_EQ(Read(kSmallId), Ramp(kSmall));
  EXPECT_TRUE(Fails(Connect(address_, stamp_, "shm", Block), StatusCode::kFailedPrecondition,
                    "--transports"));
}

TEST(FrameCodec, ReadsAndWritesThePlainMessageCutAnywhere) {
  v1::Frame plain;
  plain.mutable_header()->set_ring_slot(3);
  plain.set_payload(std::string(300, 'x') + "end");
  const std::string wire = plain.SerializeAsString();
  for (std::size_t cut = 0; cut <= wire.size(); ++cut) {
    const std::array slices = {grpc::Slice(wire.substr(0, cut)), grpc::Slice(wire.substr(cut))};
    const absl::StatusOr<Frame> frame = Decode({slices.data(), slices.size()});
    ASSERT_OK(frame);
    grpc::Slice again;
    ASSERT_TRUE(Encode(*frame).DumpToSingleSlice(&again).ok());
    ASSERT_EQ(std::string(again.begin(), again.end()), wire);
    const bool ends_a_field = cut == 0 || cut == 4 || cut == wire.size();
    ASSERT_EQ(Decode({slices.data(), 1}).ok(), ends_a_field) << cut;
  }
}

TEST(Address, IsHostAndPort) {
  for (const char* good : {"localhost:1", "[::1]:7070", "shard-0.paramd.svc:65535"}) {
    EXPECT_OK(ParseAddress(good));
  }
  for (const char* bad : {"", "localhost", ":1", "a:65536", "a:b", "http://a:1", "unix:/x:1"}) {
    EXPECT_TRUE(Fails(ParseAddress(bad), StatusCode::kInvalidArgument, "HOST:PORT")) << bad;
  }
}

}  // namespace
}  // namespace paramd::transport
