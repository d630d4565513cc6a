// Host memory straight from the kernel. Each buffer unmaps itself when its last owner goes.
//
// Shared memory is anonymous (memfd), so it needs no /dev/shm, and cannot outlive the processes
// that hold it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "core/unique_fd.h"
#include "core/view.h"

namespace paramd {

enum class Access : std::uint8_t { kReadOnly, kReadWrite };

// Returns zeroed private memory, in huge pages where the system has them.
absl::StatusOr<Buffer> MapPrivate(std::size_t bytes);

// Memory that other processes can map from `fd`. It has no name in any file system, so the kernel
// frees it when the last process that has it ends, however that happens.
struct SharedMemory {
  Buffer memory;  // This process's mapping, which is writable.
  UniqueFd fd;
};

// The size cannot change, so no process can make another's access fault. The descriptor is
// writable. If `peers` is kReadOnly, give them one from ReopenReadOnly, which another user cannot
// turn into a writable one.
absl::StatusOr<SharedMemory> CreateSharedMemory(const char* label, std::size_t bytes, Access peers);

// Maps what CreateSharedMemory made, perhaps in another process. It touches no page.
absl::StatusOr<SharedMemory> AdoptSharedMemory(UniqueFd fd, std::size_t bytes);

// Returns a descriptor of the same memory that cannot be written or mapped writable.
absl::StatusOr<UniqueFd> ReopenReadOnly(int fd);

struct FileRange {
  int fd;
  std::uint64_t offset;
  std::size_t bytes;
};

// Maps the ranges side by side. All offsets, and all sizes but the last, must be whole pages.
absl::StatusOr<Buffer> MapShared(std::span<const FileRange> ranges, Access access);

// Asks for huge pages under new shared memory, which many systems give it only on request. Call it
// before Populate, since pages that exist already have to be copied.
void PreferHugePages(const View& memory);

// Backs every page now, so that a shortage of memory shows here rather than in mid-run.
absl::Status Populate(const View& memory);

}  // namespace paramd
