// Checks that the emulation fails on the mistakes that it is meant to catch.
#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <array>
#include <vector>

#include "kernels/cuda/batch.cuh"
#include "kernels/cuda/optimizer.h"

namespace paramd::kernels::cuda {
namespace {

class Strictness : public testing::Test {
 protected:
  void SetUp() override {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    ASSERT_EQ(cudaSetDevice(1), cudaSuccess);
    ASSERT_EQ(cudaMalloc(reinterpret_cast<void**>(&memory_), 8 * sizeof(float)), cudaSuccess);
  }
  void TearDown() override { cudaFree(memory_); }

  static void Add(const void* from, float* to, std::size_t count) {
    Accumulate({{from, FloatType::kF32, to, count, false}}, {});
    cudaStreamSynchronize(nullptr);
  }

  float* memory_ = nullptr;
};

TEST_F(Strictness, WorkRunsOnlyWhenItIsWaitedFor) {
  float value = 7;
  cudaMemsetAsync(memory_, 0, sizeof(float), nullptr);
  cudaMemcpyAsync(&value, memory_, sizeof(float), cudaMemcpyDefault, nullptr);
  EXPECT_EQ(value, 7);
  cudaStreamSynchronize(nullptr);
  EXPECT_EQ(value, 0);
}

TEST_F(Strictness, TheHostCannotTouchGpuMemory) {
  EXPECT_DEATH(*static_cast<volatile float*>(memory_) = 1, "");
}

TEST_F(Strictness, AKernelCannotOverrunItsMemory) {
  EXPECT_DEATH(Add(memory_, memory_, 9), "neither allocated nor pinned");
}

TEST_F(Strictness, AKernelCannotTouchHostMemoryThatIsNotPinned) {
  const std::array<float, 8> pageable{};
  EXPECT_DEATH(Add(pageable.data(), memory_, 8), "neither allocated nor pinned");
}

TEST_F(Strictness, AKernelCannotRunOnTheWrongGpu) {
  cudaSetDevice(0);
  EXPECT_DEATH(Add(memory_, memory_, 8), "another GPU's memory");
}

__global__ void RotateWithoutSyncing(float* out) {
  __shared__ float values[kBlockThreads];
  values[threadIdx.x] = static_cast<float>(threadIdx.x);
  const float next = values[(threadIdx.x + 1) % kBlockThreads];
  if (threadIdx.x < 8) __stcs(out + threadIdx.x, next);
}

TEST_F(Strictness, ThreadSanitizerSeesAMissingSync) {
#ifndef __SANITIZE_THREAD__
  GTEST_SKIP() << "this build has no ThreadSanitizer";
#endif
  const auto run = [&] {
    Launch(RotateWithoutSyncing, 1, {}, memory_);
    cudaStreamSynchronize(nullptr);
    std::abort();
  };
  EXPECT_DEATH(run(), "data race");
}

}  // namespace
}  // namespace paramd::kernels::cuda
