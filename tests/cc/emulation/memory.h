#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace paramd::emulation {

// An allocation of a GPU, whose addresses are inaccessible, or a pinned range of the host.
struct Region {
  static constexpr int kPinned = -1;

  std::uintptr_t address = 0;
  std::size_t bytes = 0;
  int gpu = kPinned;
  bool read_only = false;
  std::shared_ptr<std::byte> contents;
  bool is_virtual = false;  // Whether cuMemMap mapped it.
  bool is_imported = false;
};

// Makes a region known to kernels and copies, and returns its address.
void* AddRegion(const Region& region);
// Dies unless a region of the right kind starts at `address`.
void RemoveRegion(void* address, bool (*is_right_kind)(const Region&));

std::size_t FreeBytes(int gpu);

// A copy of the current list of regions. Queued work makes one when it runs, so it cannot find
// memory that was freed meanwhile.
class MemoryMap {
 public:
  MemoryMap();

  // Null for host memory that is not pinned. Dies if the bytes run past the region's end.
  const Region* Find(const void* address, std::size_t bytes) const;

  // Returns where the bytes really are. It is for copies, which accept any memory.
  std::byte* Contents(const void* address, std::size_t bytes) const;

 private:
  std::vector<Region> regions_;  // By address.
};

}  // namespace paramd::emulation
