// The CUDA kernels, on a GPU or on the emulation.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <map>

#include "kernels/cuda/optimizer.h"
#include "kernels/cuda/training.h"
#include "tests/cc/kernels/backend.h"

#define EXPECT_CUDA(call) EXPECT_STREQ(Describe(call), "")

namespace paramd::kernels {
namespace {

const char* Describe(cudaError_t error) {
  return error == cudaSuccess ? "" : cudaGetErrorString(error);
}

cuda::Queue DefaultQueue() {
  cuda::Queue queue;
  EXPECT_CUDA(cudaDeviceGetAttribute(&queue.multiprocessors, cudaDevAttrMultiProcessorCount, 0));
  return queue;
}

// Copies of host arrays on the GPU, which the destructor copies back. Each has its array's
// alignment, and ends where its allocation ends, so that an overrun is an illegal access.
class Mirror {
 public:
  ~Mirror() {
    for (const auto& [array, copy] : copies_) {
      if (copy.written) Copy(const_cast<void*>(array.first), copy.start, array.second);
    }
    EXPECT_CUDA(cudaStreamSynchronize(nullptr));
    for (const auto& [array, copy] : copies_) EXPECT_CUDA(cudaFree(copy.allocation));
  }

  // Points `array` at its copy.
  template <typename T>
  void Move(T*& array, std::size_t count, FloatType type = FloatType::kF32) {
    const std::size_t bytes = count * SizeOf(type);
    if (array == nullptr || bytes == 0) return;
    Entry& copy = copies_[{array, bytes}];
    if (copy.allocation == nullptr) {
      const std::size_t offset = reinterpret_cast<std::uintptr_t>(array) % 16;
      EXPECT_CUDA(cudaMalloc(&copy.allocation, offset + bytes));
      copy.start = static_cast<char*>(copy.allocation) + offset;
      Copy(copy.start, array, bytes);
    }
    copy.written |= !std::is_const_v<T>;
    array = static_cast<T*>(copy.start);
  }

  template <typename Void>
  void Move(Rows<Void>& array, std::size_t rows, std::size_t width) {
    if (rows > 0) Move(array.data, (rows - 1) * array.stride + width, array.type);
  }

  template <typename Void>
  void Move(Heads<Void>& array, const Rope& rope, std::size_t heads, std::size_t width) {
    if (rope.batch * rope.tokens * heads == 0) return;
    const std::size_t last = (rope.batch - 1) * array.batch_stride +
                             (heads - 1) * array.head_stride +
                             (rope.tokens - 1) * array.token_stride;
    Move(array.data, last + width, array.type);
  }

  void Move(std::vector<UpdateSegment>& segments, Journal& journal) {
    Move(journal.lanes, journal.lane_count * kLaneFloats);
    for (UpdateSegment& segment : segments) {
      Move(segment.gradient, segment.count);
      Move(segment.master, segment.count);
      Move(segment.first_moment, segment.count);
      Move(segment.second_moment, segment.count);
      Move(segment.weight, segment.count, segment.weight_type);
      Move(segment.marks, CountTiles(segment.count));
    }
  }

 private:
  struct Entry {
    void* allocation = nullptr;
    void* start = nullptr;
    bool written = false;
  };

  static void Copy(void* to, const void* from, std::size_t bytes) {
    EXPECT_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, nullptr));
  }

  std::map<std::pair<const void*, std::size_t>, Entry> copies_;
};

// Points a pass at the mirror's copies of its arrays.
struct MovePass {
  template <typename Shape, typename... Arrays>
  void Matrices(const Shape& shape, Arrays&... arrays) {
    (mirror.Move(arrays, shape.rows, shape.width), ...);
  }

  void operator()(NormForward& pass) {
    Matrices(pass.norm, pass.norm.x, pass.y);
    for (Input* each : {&pass.norm.weight, &pass.bias}) mirror.Move(*each, 1, pass.norm.width);
    mirror.Move(pass.statistics, pass.norm.rows * kStatisticsPerRow);
  }

  void operator()(NormBackward& pass) {
    Matrices(pass.norm, pass.norm.x, pass.dy, pass.dx);
    mirror.Move(pass.norm.weight, 1, pass.norm.width);
    for (Output* each : {&pass.dweight, &pass.dbias}) mirror.Move(*each, 1, pass.norm.width);
    mirror.Move(pass.statistics, pass.norm.rows * kStatisticsPerRow);
    const std::size_t each = cuda::NormWorkspace(pass.norm.rows, pass.norm.width, queue);
    workspace.assign(WantedGradients(pass) * each, NAN);
    pass.workspace = workspace.data();
    mirror.Move(pass.workspace, workspace.size());
  }

  void operator()(GluForward& pass) { Matrices(pass.glu, pass.glu.gate, pass.glu.up, pass.y); }

  void operator()(GluBackward& pass) {
    Matrices(pass.glu, pass.glu.gate, pass.glu.up, pass.dy, pass.dgate, pass.dup);
  }

  void operator()(Rope& pass) {
    for (auto* table : {&pass.cos, &pass.sin}) mirror.Move(*table, pass, 1, pass.rotated_width);
    for (Rope::Operand* operand : {&pass.q, &pass.k}) {
      mirror.Move(operand->from, pass, operand->heads, pass.width);
      mirror.Move(operand->to, pass, operand->heads, pass.width);
    }
  }

  void operator()(CrossEntropy& loss) {
    mirror.Move(loss.logits, loss.rows, loss.classes);
    mirror.Move(loss.labels, 2 * loss.rows);
    mirror.Move(loss.class_weights, loss.classes);
  }

  void operator()(CrossEntropyForward& pass) {
    (*this)(pass.loss);
    mirror.Move(pass.losses, pass.loss.rows);
    mirror.Move(pass.statistics, pass.loss.rows * kStatisticsPerRow);
    mirror.Move(pass.predictions, 2 * pass.loss.rows);
  }

  void operator()(CrossEntropyBackward& pass) {
    (*this)(pass.loss);
    mirror.Move(pass.statistics, pass.loss.rows * kStatisticsPerRow);
    mirror.Move(pass.dlosses, pass.dlosses_stride == 0 ? 1 : pass.loss.rows);
    mirror.Move(pass.dlogits, pass.loss.rows, pass.loss.classes);
  }

  cuda::Queue queue;
  std::vector<float> workspace;
  Mirror mirror;
};

class CudaBackend final : public Backend {
 public:
  void Run(std::vector<ConvertSegment> segments) override {
    Mirror mirror;
    for (ConvertSegment& segment : segments) {
      mirror.Move(segment.from, segment.count, segment.from_type);
      mirror.Move(segment.to, segment.count, segment.to_type);
    }
    EXPECT_CUDA(cuda::Convert(segments, queue_));
  }

  void Run(std::vector<AccumulateSegment> segments) override {
    Mirror mirror;
    for (AccumulateSegment& segment : segments) {
      mirror.Move(segment.gradient, segment.count, segment.type);
      mirror.Move(segment.sum, segment.count);
    }
    EXPECT_CUDA(cuda::Accumulate(segments, queue_));
  }

  void Run(std::vector<UpdateSegment> segments, Journal journal) override {
    Mirror mirror;
    mirror.Move(segments, journal);
    EXPECT_CUDA(cuda::Update(segments, journal, queue_));
  }

  void UndoTornTiles(std::vector<UpdateSegment> segments, Journal journal) override {
    Mirror mirror;
    mirror.Move(segments, journal);
    EXPECT_CUDA(cuda::UndoTornTiles(segments, journal, queue_));
  }

  void Run(std::vector<RescaleSegment> segments) override {
    Mirror mirror;
    for (RescaleSegment& segment : segments) mirror.Move(segment.values, segment.count);
    EXPECT_CUDA(cuda::Rescale(segments, queue_));
  }

  std::vector<double> Measure(std::vector<NormSegment> segments, VectorNorm norm) override {
    std::vector<double> workspace(cuda::MeasureWorkspace(segments, queue_.multiprocessors),
                                  std::nan(""));
    {
      Mirror mirror;
      for (NormSegment& segment : segments) mirror.Move(segment.values, segment.count);
      double* on_gpu = workspace.data();
      mirror.Move(on_gpu, workspace.size() * sizeof(double) / sizeof(float));
      EXPECT_CUDA(cuda::Measure(segments, norm, on_gpu, queue_));
    }
    workspace.resize(segments.size());
    return workspace;
  }

  void Run(TrainingPass pass) override {
    // Pretends that the GPU has one multiprocessor, so that a few rows are enough to make blocks
    // loop.
    MovePass move{.queue = {nullptr, 1}};
    std::visit(move, pass);
    EXPECT_CUDA(std::visit([&](const auto& each) { return cuda::Run(each, move.queue); }, pass));
  }

 private:
  const cuda::Queue queue_ = DefaultQueue();
};

TEST(CudaKernels, IndexPastTwoToTheThirtyTwo) {
  constexpr std::size_t kCount = (std::size_t{1} << 32) + 4099;
  std::size_t free = 0;
  std::size_t total = 0;
  EXPECT_CUDA(cudaMemGetInfo(&free, &total));
  if (free < 5 * kCount) GTEST_SKIP() << "it needs 20 GiB of GPU memory";
  void* from = nullptr;
  void* to = nullptr;
  EXPECT_CUDA(cudaMalloc(&from, 2 * kCount));
  EXPECT_CUDA(cudaMalloc(&to, 2 * kCount));
  const auto last_of = [](void* array) { return static_cast<std::uint16_t*>(array) + kCount - 5; };
  std::array<std::uint16_t, 5> last = {0x3f80, 0x4000, 0xbf80, 0, 0x3f00};  // 1, 2, -1, 0, 0.5.
  EXPECT_CUDA(cudaMemsetAsync(from, 0, 2 * kCount, nullptr));
  EXPECT_CUDA(cudaMemcpyAsync(last_of(from), last.data(), 10, cudaMemcpyDefault, nullptr));
  EXPECT_CUDA(
      cuda::Convert({{from, FloatType::kBF16, to, FloatType::kF16, kCount}}, DefaultQueue()));
  EXPECT_CUDA(cudaMemcpyAsync(last.data(), last_of(to), 10, cudaMemcpyDefault, nullptr));
  EXPECT_CUDA(cudaStreamSynchronize(nullptr));
  EXPECT_EQ(last, (std::array<std::uint16_t, 5>{0x3c00, 0x4000, 0xbc00, 0, 0x3800}));
  for (void* array : {from, to}) EXPECT_CUDA(cudaFree(array));
}

}  // namespace

std::vector<std::string> BackendNames() { return {"CUDA"}; }

std::unique_ptr<Backend> NewBackend(const std::string& /*name*/) {
  return std::make_unique<CudaBackend>();
}

}  // namespace paramd::kernels

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    std::cout << "Skipped, for want of a GPU: " << cudaGetErrorString(error) << '\n';
    return 77;
  }
  return RUN_ALL_TESTS();
}
