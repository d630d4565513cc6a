// Runs kernels one at a time, and one block after another.
#include <array>
#include <mutex>
#include <utility>

#include "tests/cc/emulation/counts.h"
#include "tests/cc/emulation/fibers.h"
#include "tests/cc/emulation/gpus.h"
#include "tests/cc/emulation/include/cuda_runtime.h"
#include "tests/cc/emulation/memory.h"
#include "tests/cc/emulation/streams.h"

namespace paramd::emulation {

dim3 grid_size;

namespace {

constexpr unsigned kBlockThreads = kFibers;
constexpr unsigned kWarpThreads = 32;

struct Kernel {
  const std::function<void()>& thread;
  unsigned blocks;
  int gpu;
  MemoryMap memory;
};

struct Thread {
  unsigned block = 0;
  bool block_synced = false;
};

class Warp {
 public:
  // Shuffles use the two sets of slots in turn, so one barrier is enough for each.
  std::uint32_t Shuffle(std::uint32_t value, unsigned lane, unsigned flips) {
    auto& slots = slots_[shuffles_[lane]++ % 2];
    slots[lane] = value;
    barrier_.Wait();
    return slots.at(lane ^ flips);
  }

 private:
  Barrier barrier_{kWarpThreads};
  std::array<unsigned, kWarpThreads> shuffles_{};
  std::array<std::array<std::uint32_t, kWarpThreads>, 2> slots_{};
};

// The mutex guards the rest, and the grid's size.
std::mutex multiprocessor_mutex;
const Kernel* running_kernel = nullptr;
std::array<Thread, kBlockThreads> threads;
std::array<Warp, kBlockThreads / kWarpThreads> warps;
Barrier block_barrier(kBlockThreads);

void Run(const Kernel& kernel) {
  const std::lock_guard lock(multiprocessor_mutex);
  running_kernel = &kernel;
  grid_size = dim3(kernel.blocks);
  RunOnFibers([&] {
    Thread& thread = threads[CurrentFiber()];
    for (thread.block = 0; thread.block < kernel.blocks; ++thread.block) {
      kernel.thread();
      // The next block reuses the shared memory, so a barrier is needed if this block used it.
      // Only blocks that synchronize can have.
      if (std::exchange(thread.block_synced, false)) block_barrier.Wait();
    }
  });
  running_kernel = nullptr;
}

}  // namespace

cudaError_t LaunchKernel(const cudaLaunchConfig_t& config, std::function<void()> thread) {
  if (config.gridDim.x == 0) return cudaErrorInvalidConfiguration;
  if (config.blockDim.x != kBlockThreads) Die("only blocks of 256 threads are emulated");
  ++OwnCounts(CurrentGpu()).launches;
  return Enqueue(config.stream,
                 [thread = std::move(thread), blocks = config.gridDim.x, gpu = CurrentGpu()] {
                   Run({thread, blocks, gpu});
                   return true;
                 });
}

uint3 ThreadIndex() { return {CurrentFiber(), 0, 0}; }

uint3 BlockIndex() { return {threads[CurrentFiber()].block, 0, 0}; }

void SyncThreads() {
  threads[CurrentFiber()].block_synced = true;
  block_barrier.Wait();
}

std::uint32_t Shuffle(std::uint32_t value, unsigned flips) {
  return warps[CurrentFiber() / kWarpThreads].Shuffle(value, CurrentFiber() % kWarpThreads, flips);
}

void* Resolve(const void* address, std::size_t bytes, std::size_t alignment, bool writes) {
  const Region* const region = running_kernel->memory.Find(address, bytes);
  if (region == nullptr) Die("a kernel touched memory that is neither allocated nor pinned");
  if (region->gpu != Region::kPinned && region->gpu != running_kernel->gpu) {
    Die("a kernel touched another GPU's memory");
  }
  if (writes && region->read_only) Die("a kernel wrote to read-only memory");
  if (region->gpu == Region::kPinned) OwnCounts(running_kernel->gpu).pcie_bytes += bytes;
  const auto start = reinterpret_cast<std::uintptr_t>(address);
  if ((start & (alignment - 1)) != 0) Die("a kernel made a misaligned access");
  return region->contents.get() + (start - region->address);
}

}  // namespace paramd::emulation
