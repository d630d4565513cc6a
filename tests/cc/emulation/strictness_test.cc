// Checks that the emulation fails on the mistakes that it is meant to catch.
#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <array>
#include <vector>

#include "core/cuda/driver.h"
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

#define DRIVER(name) paramd::cuda::FindInDriver<decltype(name)>(#name)

TEST_F(Strictness, VirtualMemoryComesInWholeUnitsAndNeedsAccessBeforeUse) {
  constexpr std::size_t kUnit = 2 << 20;
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, 1};
  CUmemGenericAllocationHandle handle = 0;
  EXPECT_EQ(DRIVER(cuMemCreate)(&handle, kUnit / 2, &properties, 0), CUDA_ERROR_INVALID_VALUE);
  ASSERT_EQ(DRIVER(cuMemCreate)(&handle, kUnit, &properties, 0), CUDA_SUCCESS);
  CUdeviceptr address = 0;
  ASSERT_EQ(DRIVER(cuMemAddressReserve)(&address, kUnit, 0, 0, 0), CUDA_SUCCESS);
  ASSERT_EQ(DRIVER(cuMemMap)(address, kUnit, 0, handle, 0), CUDA_SUCCESS);
  auto* const floats = reinterpret_cast<float*>(address);  // NOLINT(performance-no-int-to-ptr)
  EXPECT_DEATH(Add(floats, memory_, 8), "neither allocated nor pinned");

  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READ};
  ASSERT_EQ(DRIVER(cuMemSetAccess)(address, kUnit, &access, 1), CUDA_SUCCESS);
  Add(floats, memory_, 8);
  EXPECT_DEATH(Add(memory_, floats, 8), "read-only memory");
  EXPECT_DEATH(cudaFree(floats), "released by the wrong call");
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
