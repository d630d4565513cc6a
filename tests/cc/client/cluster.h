// Whole daemons, and trainers for them, on the test device.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "client/job.h"
#include "core/text.h"
#include "server/daemon.h"
#include "tests/cc/child.h"
#include "tests/cc/device.h"
#include "tests/cc/expect.h"
#include "transport/nccl/library.h"

namespace paramd::test {

// Runs the paramd program as a child, since CUDA IPC and NCCL work only between processes.
class GpuDaemon final : public server::Daemon {
 public:
  GpuDaemon(const server::DaemonOptions& options, DeviceId gpu, const std::string& transports)
      : child_("paramd",
               {"--exit-with-stdin", "--transports=" + transports, "--listen=" + options.listen,
                "--device=" + gpu.ToString(), "--data-dir=" + options.data_dir.string(),
                absl::StrCat("--shards=", options.settings.shards),
                absl::StrCat("--shard-index=", options.shard_index),
                absl::StrCat("--memory-limit=", *options.memory_limit_bytes),
                absl::StrCat("--gpu-memory-limit=", *options.gpu_memory_limit_bytes),
                "--coordinator", options.coordinator}),
        address_(child_.ReadLine()) {
    address_.erase(0, address_.rfind(' ') + 1);
  }

  const std::string& address() const override { return address_; }
  void Stop() override { child_.CloseInput(); }
  absl::Status Run() override {
    const int status = child_.Wait();
    return status == 0 ? absl::OkStatus() : Unavailable("paramd ended with ", status);
  }

 private:
  Child child_;
  std::string address_;
};

inline std::vector<std::string> TestTransports() {
  if (!OnGpu()) return {"grpc", "shm"};
  if (!transport::nccl::Library::Load().ok()) return {"grpc", "shm", "cuda-ipc"};
  return {"grpc", "shm", "cuda-ipc", "nccl"};
}

class ClusterTest : public testing::Test {
 protected:
  using Trainer = std::unique_ptr<client::Job>;

  void TearDown() override {
    Stop();
    std::filesystem::remove_all(directory_);
  }

  virtual DeviceId DeviceOfShard(std::uint32_t /*shard*/) const { return TestDeviceId(); }

  void Start(std::uint32_t shards, std::uint64_t memory_limit = kGiB,
             std::uint64_t gpu_memory_limit = kGiB) {
    for (std::uint32_t index = 0; index < shards; ++index) {
      server::DaemonOptions options{.listen = "127.0.0.1:0",
                                    .data_dir = directory_ / std::to_string(index),
                                    .shard_index = index,
                                    .settings = {.shards = shards},
                                    .coordinator = index == 0 ? "" : address(),
                                    .memory_limit_bytes = memory_limit};
      if (OnGpu()) options.gpu_memory_limit_bytes = gpu_memory_limit;
      // NCCL is taken only where the others cannot be had.
      std::string transports = transport_ == "nccl" ? "nccl" : "shm,cuda-ipc";
      if (index >= near_shards_) {
        transports = "grpc";
        options.transports.clear();
      }
      daemons_.push_back(
          OnGpu() ? std::make_unique<GpuDaemon>(options, DeviceOfShard(index), transports)
                  : server::Daemon::Start(options).value());
      runs_.push_back(std::async(std::launch::async, &server::Daemon::Run, daemons_.back().get()));
    }
  }

  void Stop() {
    for (const auto& daemon : daemons_) daemon->Stop();
    for (auto& run : runs_) EXPECT_OK(run.get());
    runs_.clear();
    daemons_.clear();
  }

  std::string address() const { return daemons_.front()->address(); }
  client::Admin Admin() const { return client::Admin::Connect(address()).value(); }

  client::JobOptions Options(std::uint32_t rank = 0, std::uint32_t world_size = 1) const {
    return {.address = address(),
            .name = "job",
            .rank = rank,
            .world_size = world_size,
            .resume = true,
            .transport = transport_,
            .device = TestDevice(),
            .patience = {.timeout = std::chrono::seconds(60)}};
  }

  // Every tensor as a Ramp.
  client::Contents Ramps(float factor = 1) const {
    client::Contents contents;
    for (TensorId id = 0; std::cmp_less(id, spec_.tensors_size()); ++id) {
      contents.tensors.push_back({.tensor = id, .memory = Share(Ramp(Size(id), factor))});
    }
    return contents;
  }

  Trainer Attach(const client::JobOptions& options) const {
    v1::JobSpec spec = spec_;
    if (options.transport == "shm") spec.set_offload_weights(true);
    Trainer trainer = client::Job::Attach(options, spec, Ramps()).value();
    EXPECT_THAT(options.transport, testing::AnyOf("auto", trainer->routes().front().transport()));
    return trainer;
  }
  Trainer Attach(std::uint32_t rank = 0, std::uint32_t world_size = 1) const {
    return Attach(Options(rank, world_size));
  }

  std::size_t Size(TensorId tensor) const { return ElementCount(TensorOf(spec_, tensor)); }

  absl::Status Scatter(const Trainer& trainer, TensorId tensor, float factor) const {
    return trainer->Scatter(tensor, v1::F32, OnDevice(Ramp(Size(tensor), factor)));
  }

  // Whether the trainer sees the tensor as `factor` times a Ramp.
  testing::AssertionResult Sees(const Trainer& trainer, TensorId tensor, float factor) const {
    const absl::StatusOr<Buffer> weight = trainer->Fetch(tensor);
    if (!weight.ok()) return testing::AssertionFailure() << weight.status();
    if (ValuesOf(*weight) == Ramp(Size(tensor), factor)) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the first element is " << ValuesOf(*weight).at(0);
  }

  // SGD at rate 1.
  static client::SlotReport Report() { return {.groups = {Rate(1)}}; }

  static auto StepLater(const Trainer& trainer, const client::SlotReport& report = Report()) {
    return std::async(std::launch::async, [&trainer, report] { return trainer->Step(report); });
  }

  // Returns once the job's status says `text`.
  void AwaitDetail(const std::string& text) const {
    const client::Admin admin = Admin();
    for (int tries = 0; admin.DescribeWait("job").find(text) == std::string::npos; ++tries) {
      ASSERT_LT(tries, 3000) << admin.DescribeWait("job");
      usleep(10'000);
    }
  }

  static constexpr TensorId kLarge = 0;
  static constexpr TensorId kSmall = 1;
  static constexpr TensorId kFrozen = 2;
  v1::JobSpec spec_ = MakeSpec({{700'001}, {5}, {300'000, false}, {0}});
  std::string transport_ = "auto";
  std::uint32_t near_shards_ = kMaxShards;  // The rest share no memory, as if on other nodes.
  const std::filesystem::path directory_ =
      std::filesystem::path(testing::TempDir()) / ("paramd-" + RandomHex());

 private:
  std::vector<std::unique_ptr<server::Daemon>> daemons_;
  std::vector<std::future<absl::Status>> runs_;
};

}  // namespace paramd::test
