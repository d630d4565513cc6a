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
  int fd = -1;  // Of the contents, if this process allocated them.
};

// The regions as they are now. Queued work takes one when it runs, so it misses what was freed.
class MemoryMap {
 public:
  MemoryMap();

  // Null for host memory that is not pinned. Dies if the bytes run past the region's end.
  const Region* Find(const void* address, std::size_t bytes) const;

  // Where the bytes really are, for a copy, which takes any memory.
  std::byte* Contents(const void* address, std::size_t bytes) const;

 private:
  std::vector<Region> regions_;  // By address.
};

}  // namespace paramd::emulation
