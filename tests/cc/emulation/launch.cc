// Runs kernels one at a time, and one block after another, on threads that are reused.
#include <array>
#include <barrier>
#include <mutex>
#include <thread>
#include <utility>

#include "tests/cc/emulation/gpus.h"
#include "tests/cc/emulation/include/cuda_runtime.h"
#include "tests/cc/emulation/memory.h"
#include "tests/cc/emulation/streams.h"

namespace paramd::emulation {

thread_local uint3 thread_index;
thread_local uint3 block_index;
thread_local dim3 grid_size;

namespace {

constexpr unsigned kBlockThreads = 256;
constexpr unsigned kWarpThreads = 32;

struct Kernel {
  const std::function<void()>& thread;
  unsigned blocks;
  int gpu;
  MemoryMap memory;
};

thread_local const Kernel* running_kernel = nullptr;
thread_local bool block_synced = false;

class Warp {
 public:
  // Shuffles use the two sets of slots in turn, so one barrier is enough for each.
  std::uint32_t Shuffle(std::uint32_t value, unsigned lane, unsigned flips) {
    auto& slots = slots_[shuffles_[lane]++ % 2];
    slots[lane] = value;
    barrier_.arrive_and_wait();
    return slots.at(lane ^ flips);
  }

 private:
  std::barrier<> barrier_{kWarpThreads};
  std::array<unsigned, kWarpThreads> shuffles_{};
  std::array<std::array<std::uint32_t, kWarpThreads>, 2> slots_{};
};

class Multiprocessor {
 public:
  static Multiprocessor& Get() {
    static auto* const kMultiprocessor = new Multiprocessor;
    return *kMultiprocessor;
  }

  void Run(const Kernel& kernel) {
    const std::lock_guard lock(mutex_);
    kernel_ = &kernel;
    launch_.arrive_and_wait();
    launch_.arrive_and_wait();
  }

  void SyncBlock() { block_.arrive_and_wait(); }
  Warp& warp() { return warps_[thread_index.x / kWarpThreads]; }

 private:
  Multiprocessor() {
    for (unsigned index = 0; index < kBlockThreads; ++index) {
      std::thread(&Multiprocessor::Serve, this, index).detach();
    }
  }

  [[noreturn]] void Serve(unsigned index) {
    thread_index = {index, 0, 0};
    while (true) {
      launch_.arrive_and_wait();
      running_kernel = kernel_;
      grid_size = dim3(kernel_->blocks);
      for (block_index = {}; block_index.x < kernel_->blocks; ++block_index.x) {
        kernel_->thread();
        // The next block reuses the shared memory, so a barrier is needed if this block used it.
        // Only blocks that synchronize can have.
        if (std::exchange(block_synced, false)) SyncBlock();
      }
      launch_.arrive_and_wait();
    }
  }

  std::mutex mutex_;
  const Kernel* kernel_ = nullptr;
  std::barrier<> launch_{kBlockThreads + 1};
  std::barrier<> block_{kBlockThreads};
  std::array<Warp, kBlockThreads / kWarpThreads> warps_;
};

}  // namespace

cudaError_t LaunchKernel(const cudaLaunchConfig_t& config, std::function<void()> thread) {
  if (config.gridDim.x == 0) return cudaErrorInvalidConfiguration;
  if (config.blockDim.x != kBlockThreads) Die("only blocks of 256 threads are emulated");
  return Enqueue(config.stream,
                 [thread = std::move(thread), blocks = config.gridDim.x, gpu = CurrentGpu()] {
                   Multiprocessor::Get().Run({thread, blocks, gpu});
                   return true;
                 });
}

void SyncThreads() {
  block_synced = true;
  Multiprocessor::Get().SyncBlock();
}

std::uint32_t Shuffle(std::uint32_t value, unsigned flips) {
  return Multiprocessor::Get().warp().Shuffle(value, thread_index.x % kWarpThreads, flips);
}

void* Resolve(const void* address, std::size_t bytes, std::size_t alignment, bool writes) {
  const Region* const region = running_kernel->memory.Find(address, bytes);
  if (region == nullptr) Die("a kernel touched memory that is neither allocated nor pinned");
  if (region->gpu != Region::kPinned && region->gpu != running_kernel->gpu) {
    Die("a kernel touched another GPU's memory");
  }
  if (writes && region->read_only) Die("a kernel wrote to read-only memory");
  const auto start = reinterpret_cast<std::uintptr_t>(address);
  if ((start & (alignment - 1)) != 0) Die("a kernel made a misaligned access");
  return region->contents.get() + (start - region->address);
}

}  // namespace paramd::emulation
