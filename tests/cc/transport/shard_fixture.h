// A real shard in another process, and a link to it. The test plays the coordinator.
#pragma once

#include <optional>
#include <ostream>

#include "absl/strings/escaping.h"
#include "core/host_device.h"
#include "paramd/v1/control.pb.h"
#include "tests/cc/child.h"
#include "tests/cc/device.h"
#include "tests/cc/expect.h"
#include "transport/grpc/channel.h"
#include "transport/grpc/dialer.h"
#include "transport/nccl/library.h"

namespace paramd::test {

using transport::Completion;
using transport::Link;
using transport::Transfer;

// More than the upload window, and not a whole number of chunks.
inline constexpr std::size_t kLarge = (11 * kChunkElements) + 13;
inline constexpr std::size_t kSmall = 7;
inline constexpr TensorId kLargeId = 0;
inline constexpr TensorId kSmallId = 1;
inline constexpr TensorId kFrozenId = 2;
inline constexpr TensorId kHalfId = 3;

// Which sides use the GPU, if the tests have one, and which transport connects them.
struct Layout {
  std::string name;
  std::string transport;
  bool gpu_trainer = false;
  bool gpu_shard = false;
  bool offload = false;
};

inline void PrintTo(const Layout& layout, std::ostream* out) { *out << layout.name; }

class ShardFixture : public testing::Test {
 protected:
  void Start(const Layout& layout, std::vector<std::string> offered = {"shm", "cuda-ipc", "nccl"},
             std::vector<std::string> environment = {}) {
    if (layout.transport == "nccl") {
      if (const auto nccl = transport::nccl::Library::Load(); !nccl.ok())
        GTEST_SKIP() << nccl.status();
    }
    device_ = layout.gpu_trainer ? TestDevice() : NewHostDevice();
    offered.insert(offered.begin(), layout.gpu_shard ? TestDeviceId().ToString() : "cpu");
    shard_.emplace("bare_shard", std::move(offered), std::move(environment));
    address_ = shard_->ReadLine();

    stamp_.set_job_id(77);
    v1::JobSpec spec = spec_;
    spec.set_offload_weights(layout.offload);
    spec.set_offload_optimizer(layout.offload);
    ASSERT_OK(Allocate(spec));
    absl::StatusOr<std::unique_ptr<Link>> link = Connect(address_, layout.transport, NewCaller());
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

  // The shard's exit status shows whether the sanitizers found anything there.
  void TearDown() override {
    link_.reset();
    if (!shard_) return;
    shard_->CloseInput();
    EXPECT_EQ(shard_->Wait(), 0);
  }

  transport::Caller NewCaller() const {
    return {stamp_, device_, [](const Completion& completion) { return completion.Wait(); }};
  }

  // For frames that no link would send.
  transport::Dialer NewDialer() const {
    return {transport::NewChannel(address_).value(), "the shard", NewCaller()};
  }

  absl::Status Run(v1::Command command) {
    command.set_id(1);
    *command.mutable_stamp() = stamp_;
    shard_->WriteLine(absl::Base64Escape(command.SerializeAsString()));
    std::string bytes;
    if (!absl::Base64Unescape(shard_->ReadLine(), &bytes) || !answer_.ParseFromString(bytes) ||
        answer_.command_id() != 1) {
      return Unavailable("the shard did not answer");
    }
    return FromProto(answer_.error());
  }

  absl::Status Allocate(const v1::JobSpec& spec) {
    v1::Command allocate;
    *allocate.mutable_allocate()->mutable_spec() = spec;
    allocate.mutable_allocate()->set_shard_count(1);
    return Run(allocate);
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
    *apply.mutable_apply()->add_groups() = Rate(1);
    apply.mutable_apply()->set_gradient_scale(1);
    apply.mutable_apply()->mutable_tensor_steps()->Resize(static_cast<int>(tensors.size()), 1);
    stamp_ = Ahead(1, 1);
    ASSERT_OK(Run(apply));
  }

  const Piece* PieceOf(TensorId tensor) const { return &placement_.PiecesOf(tensor).front(); }

  Transfer Whole(TensorId tensor, std::vector<float> values) const {
    return {PieceOf(tensor), v1::F32, CopyTo(*device_, Share(std::move(values)))};
  }

  Completion Scatter(const v1::Stamp& stamp, std::vector<Transfer> gradients,
                     std::uint32_t slot = 0) {
    return link_->Scatter(stamp, slot, std::move(gradients), {});
  }

  std::vector<float> Read(TensorId tensor, v1::Part part = v1::WEIGHT) {
    const Transfer into = Whole(tensor, std::vector<float>(PieceOf(tensor)->count));
    EXPECT_OK(link_->Gather(stamp_, part, {into}, {}).Wait());
    return ValuesOf(into.memory);
  }

  const v1::JobSpec spec_ = MakeSpec({{kLarge}, {kSmall}, {kSmall, false}, {2, true, v1::BF16}});
  const Placement placement_{spec_, 1};
  std::shared_ptr<Device> device_;  // The trainer's.
  std::optional<Child> shard_;
  std::string address_;
  v1::Stamp stamp_;
  v1::ShardMessage::Answer answer_;
  std::unique_ptr<Link> link_;
};

}  // namespace paramd::test
