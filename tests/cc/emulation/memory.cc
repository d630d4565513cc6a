#include "tests/cc/emulation/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "tests/cc/emulation/gpus.h"

namespace paramd::emulation {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::uintptr_t, Region> regions;
};

Registry& TheRegistry() {
  static auto* const kRegistry = new Registry;
  return *kRegistry;
}

std::size_t TotalBytes() {
  const char* const mebibytes = std::getenv("EMULATED_GPU_MIB");
  return (mebibytes == nullptr ? 4096 : std::stoul(mebibytes)) << 20;
}

// Maps `fd` twice: an inaccessible mapping for the GPU address, and a usable one for the emulation.
Region MapOnGpu(int fd, std::size_t bytes) {
  void* const address = mmap(nullptr, bytes, PROT_NONE, MAP_SHARED, fd, 0);
  void* const contents = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (address == MAP_FAILED || contents == MAP_FAILED) Die("the host is out of memory");
  const auto unmap = [=](std::byte*) {
    munmap(address, bytes);
    munmap(contents, bytes);
    close(fd);
  };
  return {.address = reinterpret_cast<std::uintptr_t>(address),
          .bytes = bytes,
          .gpu = CurrentGpu(),
          .contents = {static_cast<std::byte*>(contents), unmap}};
}

}  // namespace

void* AddRegion(const Region& region) {
  const std::lock_guard lock(TheRegistry().mutex);
  auto& regions = TheRegistry().regions;
  const auto next = regions.lower_bound(region.address + region.bytes);
  if (next != regions.begin()) {
    const Region& before = std::prev(next)->second;
    if (before.address + before.bytes > region.address) Die("memory was pinned twice");
  }
  regions[region.address] = region;
  return reinterpret_cast<void*>(region.address);  // NOLINT(performance-no-int-to-ptr)
}

void RemoveRegion(void* address, bool (*is_right_kind)(const Region&)) {
  const std::lock_guard lock(TheRegistry().mutex);
  const auto removed = TheRegistry().regions.extract(reinterpret_cast<std::uintptr_t>(address));
  if (!removed || !is_right_kind(removed.mapped())) Die("memory was released by the wrong call");
}

std::size_t FreeBytes(int gpu) {
  const std::lock_guard lock(TheRegistry().mutex);
  std::size_t free = TotalBytes();
  for (const auto& [address, region] : TheRegistry().regions) {
    if (region.gpu == gpu && !region.is_imported) free -= std::min(free, region.bytes);
  }
  return free;
}

MemoryMap::MemoryMap() {
  const std::lock_guard lock(TheRegistry().mutex);
  for (const auto& [address, region] : TheRegistry().regions) regions_.push_back(region);
}

const Region* MemoryMap::Find(const void* address, std::size_t bytes) const {
  const auto start = reinterpret_cast<std::uintptr_t>(address);
  const auto after = std::ranges::upper_bound(regions_, start, {}, &Region::address);
  if (after == regions_.begin()) return nullptr;
  const Region& region = *std::prev(after);
  if (start >= region.address + region.bytes) return nullptr;
  if (start + bytes > region.address + region.bytes) Die("an access runs past its allocation");
  return &region;
}

std::byte* MemoryMap::Contents(const void* address, std::size_t bytes) const {
  const Region* const region = Find(address, bytes);
  if (region == nullptr) return static_cast<std::byte*>(const_cast<void*>(address));
  return region->contents.get() + (reinterpret_cast<std::uintptr_t>(address) - region->address);
}

}  // namespace paramd::emulation

namespace emulation = paramd::emulation;
using emulation::Region;

// NOLINTBEGIN(readability-*): the names are CUDA's.
cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  *free = emulation::FreeBytes(emulation::CurrentGpu());
  *total = emulation::TotalBytes();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, std::size_t bytes) {
  if (bytes > emulation::FreeBytes(emulation::CurrentGpu())) return cudaErrorMemoryAllocation;
  const int fd = memfd_create("emulated-gpu", MFD_CLOEXEC);
  if (bytes == 0 || ftruncate(fd, static_cast<off_t>(bytes)) != 0) return cudaErrorInvalidValue;
  const Region region = emulation::MapOnGpu(fd, bytes);
  std::memset(region.contents.get(), 0xff, std::min<std::size_t>(bytes, 1 << 20));  // NaNs.
  *address = emulation::AddRegion(region);
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  emulation::RemoveRegion(address, [](const Region& region) {
    return region.gpu != Region::kPinned && !region.is_virtual;
  });
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* address, std::size_t bytes, unsigned flags) {
  const bool read_only = (flags & cudaHostRegisterReadOnly) != 0;
  if (madvise(address, bytes, read_only ? MADV_POPULATE_READ : MADV_POPULATE_WRITE) != 0) {
    return cudaErrorInvalidValue;
  }
  emulation::AddRegion({.address = reinterpret_cast<std::uintptr_t>(address),
                        .bytes = bytes,
                        .read_only = read_only,
                        .contents = {static_cast<std::byte*>(address), [](std::byte*) {}}});
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  if (msync(address, 1, MS_ASYNC) != 0) emulation::Die("memory was unmapped while pinned");
  emulation::RemoveRegion(address,
                          [](const Region& region) { return region.gpu == Region::kPinned; });
  return cudaSuccess;
}
// NOLINTEND(readability-*)
