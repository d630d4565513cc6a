// What one step of Llama-8B asks of eight GPUs, each with a shard and a trainer. The model, the
// cache and the batches all have a 128th of their real size.
#include "tests/cc/emulation/counts.h"

#include <array>
#include <cstdlib>
#include <ranges>

#include "absl/cleanup/cleanup.h"
#include "tests/cc/client/cluster.h"
#include "tests/cc/emulation/gpus.h"
#include "tests/cc/emulation/streams.h"

namespace paramd::test {
namespace {

using emulation::Counts;

constexpr std::int64_t kScale = 128;
constexpr std::size_t kWeightBytes = 2;

// Tensors are numbered in the order of the forward pass: the embedding, the layers, a norm and the
// head.
struct Model {
  std::int64_t embedding;
  std::vector<std::int64_t> layer;
  TensorId layers;

  static Model Llama(std::int64_t hidden, std::int64_t inner, std::int64_t vocabulary,
                     TensorId layers) {
    const std::int64_t square = hidden * hidden;
    const std::int64_t key = hidden * 1024;
    const std::int64_t wide = hidden * inner;
    return {
        vocabulary * hidden, {hidden, square, key, key, square, hidden, wide, wide, wide}, layers};
  }

  v1::JobSpec Spec(std::int64_t scale, v1::Optimizer optimizer = v1::SGD) const {
    std::vector<TensorPlan> plans;
    const auto add = [&](std::int64_t elements) {
      plans.push_back({elements / scale, true, v1::BF16});
    };
    add(embedding);
    for (TensorId i = 0; i < layers; ++i) std::ranges::for_each(layer, add);
    add(layer.front());
    add(embedding);
    return MakeSpec(plans, optimizer);
  }

  TensorId head() const { return 2 + (layers * layer.size()); }

  // The fetches of a forward and a backward pass with gradient checkpointing.
  std::vector<TensorId> Fetches() const {
    std::vector<TensorId> fetches;
    for (TensorId tensor = 0; tensor <= head(); ++tensor) fetches.push_back(tensor);
    fetches.insert(fetches.end(), {head(), head() - 1});
    for (TensorId end = head() - 1; end > 1; end -= layer.size()) {
      const auto tensors = std::views::iota(static_cast<TensorId>(end - layer.size()), end);
      std::ranges::copy(tensors, std::back_inserter(fetches));
      std::ranges::reverse_copy(tensors, std::back_inserter(fetches));
    }
    return fetches;
  }
};

Model Llama8B() { return Model::Llama(4096, 14'336, 128'256, 32); }

class EightGpus : public ClusterTest {
 protected:
  struct Worker {
    std::shared_ptr<Gpu> gpu;
    std::unique_ptr<Stream> stream;
    Buffer gradient;  // Zeros, enough for any tensor.
    // Like torch's allocator, it hands memory out again while the stream has yet to use it.
    std::shared_ptr<std::vector<Buffer>> pool = std::make_shared<std::vector<Buffer>>();
    Trainer trainer;
  };

  static void SetUpTestSuite() {
    std::filesystem::create_directories(CountsFolder());
    setenv("EMULATED_GPU_COUNTS", CountsFolder().c_str(), 1);
  }
  static void TearDownTestSuite() { std::filesystem::remove_all(CountsFolder()); }
  static std::filesystem::path CountsFolder() {
    return std::filesystem::path(testing::TempDir()) / absl::StrCat("paramd-counts-", getpid());
  }

  void TearDown() override {
    workers_.clear();
    EXPECT_OK(Admin().DeleteJob("job"));
    ClusterTest::TearDown();
  }

  DeviceId DeviceOfShard(std::uint32_t shard) const override {
    return {DeviceId::Kind::kCuda, static_cast<int>(shard)};
  }

  void Begin(const Model& model, std::uint32_t shards, std::uint32_t trainers,
             std::int64_t scale = kScale) {
    const v1::JobSpec real = model.Spec(1);
    spec_.mutable_tensors()->CopyFrom(model.Spec(scale).tensors());
    Start(shards);
    client::Pace pace = client::Pace::For(real, TestDeviceId(), shards, trainers);
    for (std::size_t* bytes : {&pace.batch_bytes, &pace.lookahead_bytes, &pace.unacknowledged_bytes,
                               &pace.frame_bytes}) {
      *bytes /= scale;
    }
    client::Contents zeros;
    const std::int64_t largest = std::max(model.embedding, std::ranges::max(model.layer));
    const Buffer host = Share(std::vector<std::uint16_t>(largest / scale));
    for (TensorId id = 0; std::cmp_less(id, spec_.tensors_size()); ++id) {
      zeros.tensors.push_back({id, v1::WEIGHT, v1::BF16, host.Slice(0, Size(id) * kWeightBytes)});
    }
    for (std::uint32_t rank = 0; rank < trainers; ++rank) {
      Worker& worker = workers_.emplace_back(OpenGpu(static_cast<int>(rank)).value());
      worker.stream = worker.gpu->NewStream();
      worker.gradient = CopyTo(*worker.gpu, host);
      client::JobOptions options = Options(rank, trainers);
      options.device = worker.gpu;
      options.pace = pace;
      options.allocate = [pool = worker.pool, gpu = worker.gpu](std::size_t bytes) {
        const auto free = std::ranges::find_if(*pool, [&](const Buffer& buffer) {
          return buffer.view.size() == bytes && buffer.owner.use_count() == 1;
        });
        return free != pool->end() ? *free : pool->emplace_back(gpu->Allocate(bytes).value());
      };
      options.cache_bytes =
          cache_bytes_.value_or(DefaultCacheBytes(client::ModelBytes(real), 60 * kGiB)) / scale;
      worker.trainer = client::Job::Attach(options, spec_, zeros).value();
    }
  }

  void Fetch(const std::vector<TensorId>& tensors) {
    for (const Worker& worker : workers_) ASSERT_OK(worker.trainer->BeginStep());
    for (const TensorId tensor : tensors) {
      for (const Worker& worker : workers_)
        ASSERT_OK(worker.trainer->Fetch(tensor, worker.stream.get()));
    }
  }

  // The trainers keep pace with one another, as equal GPUs do.
  void Backward() {
    for (TensorId tensor = spec_.tensors_size(); tensor-- > 0;) {
      for (const Worker& worker : workers_) {
        ASSERT_OK(worker.trainer->Scatter(tensor, v1::BF16,
                                          worker.gradient.Slice(0, Size(tensor) * kWeightBytes),
                                          worker.stream.get()));
      }
    }
  }

  void Step() {
    client::SlotReport report = Report();
    report.groups[0].set_eps(1);
    std::vector<std::future<absl::StatusOr<v1::StepOutcome>>> steps;
    steps.reserve(workers_.size());
    for (const Worker& worker : workers_) steps.push_back(StepLater(worker.trainer, report));
    for (auto& step : steps) ASSERT_OK(step.get());
  }

  // Returns the first trainer's traffic in a step after the first.
  client::Traffic SteadyTraffic(const std::vector<TensorId>& fetches) {
    Fetch(fetches);
    Step();
    const client::Traffic before = workers_[0].trainer->traffic();
    Reset();
    Fetch(fetches);
    Step();
    const client::Traffic after = workers_[0].trainer->traffic();
    RecordProperty("misses", absl::StrCat(after.cache_misses - before.cache_misses));
    RecordProperty("gathered_percent",
                   absl::StrCat(100 * (after.gathered_bytes - before.gathered_bytes) /
                                client::ModelBytes(spec_)));
    return {.gathered_bytes = after.gathered_bytes - before.gathered_bytes,
            .cache_misses = after.cache_misses - before.cache_misses};
  }

  static Counts& OfShard(int gpu) { return emulation::CountsOf("paramd", gpu); }
  static Counts& OfTrainer(int gpu) { return emulation::OwnCounts(gpu); }
  static void Reset() {
    for (int gpu = 0; gpu < emulation::kGpuCount; ++gpu) {
      for (Counts* counts : {&OfShard(gpu), &OfTrainer(gpu)})
        counts->launches = counts->copied_bytes = counts->pcie_bytes = 0;
    }
  }

  std::optional<std::size_t> cache_bytes_;  // At the real size.
  std::vector<Worker> workers_;
};

TEST_F(EightGpus, TrainersCopyEachGatheredByteOnceAndShardsNone) {
  cache_bytes_ = kGiB;
  Begin(Llama8B(), 8, 8);
  const client::Traffic traffic = SteadyTraffic(Llama8B().Fetches());
  EXPECT_LE(traffic.cache_misses, 3);
  EXPECT_LE(traffic.gathered_bytes, 2 * client::ModelBytes(spec_));
  EXPECT_GT(traffic.gathered_bytes, client::ModelBytes(spec_));
  EXPECT_EQ(OfTrainer(0).copied_bytes, traffic.gathered_bytes);
  for (int gpu = 0; gpu < 8; ++gpu)
    EXPECT_LE(OfShard(gpu).copied_bytes, sizeof(double));  // The norm.
}

TEST_F(EightGpus, WithOneShardNothingIsCopied) {
  Begin(Llama8B(), 1, 1, 8 * kScale);
  EXPECT_EQ(SteadyTraffic(Llama8B().Fetches()).gathered_bytes, 0);
  EXPECT_EQ(OfTrainer(0).copied_bytes, 0);
}

class Shapes : public EightGpus, public testing::WithParamInterface<Model> {};

// Qwen2.5-32B, and Mixtral-8x7B with its experts in two stacks.
INSTANTIATE_TEST_SUITE_P(Large, Shapes,
                         testing::Values(Model::Llama(5120, 27'648, 152'064, 64),
                                         Model{32'000L * 4096,
                                               {4096, 4096L * 4096, 4096L * 1024, 4096L * 1024,
                                                4096L * 4096, 4096, 8L * 4096, 16L * 4096 * 14'336,
                                                8L * 4096 * 14'336},
                                               32}));

TEST_P(Shapes, TheDefaultCacheIsEnough) {
  transport_ = "grpc";
  Begin(GetParam(), 1, 1, 8 * kScale);
  const client::Traffic traffic = SteadyTraffic(GetParam().Fetches());
  EXPECT_LE(traffic.cache_misses, 3);
  EXPECT_LE(traffic.gathered_bytes, 2 * client::ModelBytes(spec_));
}

TEST_F(EightGpus, APassIsQueuedWithoutWaitingForTheGpu) {
  Begin(Llama8B(), 8, 1, 8 * kScale);
  SteadyTraffic(Llama8B().Fetches());
  Reset();
  // The first step's wrong guesses took memory for as long as they happened to be in flight.
  workers_[0].pool->clear();
  const auto is_busy = std::make_shared<std::atomic<bool>>(true);
  const absl::Cleanup release = [&] { *is_busy = false; };
  ASSERT_OK(workers_[0].stream->Launch([&](void* native) {
    emulation::Enqueue(static_cast<cudaStream_t>(native), [is_busy] { return !*is_busy; });
    return absl::OkStatus();
  }));
  Fetch(Llama8B().Fetches());
  EXPECT_EQ(OfTrainer(0).copied_bytes, 0);
  std::size_t allocated = 0;
  for (const Buffer& buffer : *workers_[0].pool) allocated += buffer.view.size();
  EXPECT_LT(allocated, 3 * workers_[0].trainer->cache_bytes());
  // The weights must not change under the work that is queued.
  auto step = StepLater(workers_[0].trainer);
  EXPECT_EQ(step.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  *is_busy = false;
  EXPECT_OK(step.get());
}

TEST_F(EightGpus, AShardAddsAllGradientsInFewLaunches) {
  Begin(Llama8B(), 8, 8);
  Reset();
  Backward();
  Step();
  Fetch(Llama8B().Fetches());  // The launches of the norm and the update are counted too.
  for (int gpu = 0; gpu < 8; ++gpu) {
    EXPECT_LT(OfShard(gpu).launches, 50);
    EXPECT_GT(OfShard(gpu).launches, 0);
    RecordProperty(absl::StrCat("launches_of_shard_", gpu),
                   absl::StrCat(OfShard(gpu).launches.load()));
  }
}

TEST_F(EightGpus, OffloadedStateCrossesPcieOnceEachWayHoweverManyMicroBatches) {
  spec_.set_optimizer(v1::ADAM);
  spec_.set_offload_optimizer(true);
  Begin(Llama8B(), 8, 8, 8 * kScale);
  for (const int micro_batches : {1, 2}) {
    Reset();
    for (int batch = 0; batch < micro_batches; ++batch) {
      Fetch(Llama8B().Fetches());
      Backward();
    }
    Step();
    Fetch(Llama8B().Fetches());  // This waits for the update.
    std::uint64_t bytes = 0;
    for (int gpu = 0; gpu < 8; ++gpu) bytes += OfShard(gpu).pcie_bytes + OfTrainer(gpu).pcie_bytes;
    EXPECT_EQ(bytes / (client::ModelBytes(spec_) / kWeightBytes), 24);
  }
}

}  // namespace
}  // namespace paramd::test
