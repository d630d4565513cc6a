#include "core/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd {
namespace {

constexpr std::size_t kHugePageBytes = 2 * kMiB;
constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;
constexpr int kAdviseCollapse = 25;  // MADV_COLLAPSE of Linux 6.1, which older C libraries lack.

absl::StatusOr<Buffer> MapAnonymous(std::size_t bytes, int protection) {
  const std::size_t length = std::max<std::size_t>(bytes, 1);
  void* address = mmap(nullptr, length, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) return ErrnoError("cannot map " + FormatBytes(bytes));
  return Buffer{View(DeviceId{}, address, bytes),
                Owner(address, [length](void* start) { munmap(start, length); })};
}

// Memory that could hold a huge page starts on the boundary of one.
absl::StatusOr<Buffer> MapAligned(std::size_t bytes, int protection) {
  if (bytes < kHugePageBytes) return MapAnonymous(bytes, protection);
  ASSIGN_OR_RETURN(const Buffer padded, MapAnonymous(bytes + kHugePageBytes, protection));
  void* start = padded.view.HostBytes().data();
  std::size_t space = padded.view.size();
  std::align(kHugePageBytes, bytes, start, space);
  return padded.Slice(padded.view.size() - space, bytes);
}

absl::StatusOr<SharedMemory> MapWhole(UniqueFd fd, std::size_t bytes) {
  const FileRange whole{fd.get(), 0, bytes};
  ASSIGN_OR_RETURN(Buffer memory, MapShared({&whole, 1}, Access::kReadWrite));
  return SharedMemory{std::move(memory), std::move(fd)};
}

}  // namespace

absl::StatusOr<Buffer> MapPrivate(std::size_t bytes) {
  ASSIGN_OR_RETURN(Buffer memory, MapAligned(bytes, PROT_READ | PROT_WRITE));
  // This is only a hint, so errors are ignored.
  if (bytes >= kHugePageBytes) madvise(memory.view.HostBytes().data(), bytes, MADV_HUGEPAGE);
  return memory;
}

absl::StatusOr<SharedMemory> CreateSharedMemory(const char* label, std::size_t bytes,
                                                Access peers) {
  UniqueFd fd(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd.valid()) return ErrnoError("cannot create shared memory");
  if (ftruncate(fd.get(), static_cast<off_t>(bytes)) != 0) {
    return ErrnoError("cannot create " + FormatBytes(bytes) + " of shared memory");
  }
  // The mode keeps a peer from opening its descriptor again for writing. A seal against writes
  // would also stop AdoptSharedMemory.
  if (fcntl(fd.get(), F_ADD_SEALS, kSeals) != 0 ||
      (peers == Access::kReadOnly && fchmod(fd.get(), S_IRUSR) != 0)) {
    return ErrnoError("cannot seal shared memory");
  }
  return MapWhole(std::move(fd), bytes);
}

absl::StatusOr<SharedMemory> AdoptSharedMemory(UniqueFd fd, std::size_t bytes) {
  struct stat file{};
  const int seals = fcntl(fd.get(), F_GET_SEALS);
  if (seals < 0 || (seals & kSeals) != kSeals || fstat(fd.get(), &file) != 0) {
    return FailedPrecondition("the descriptor is not of shared memory with a fixed size");
  }
  if (std::cmp_not_equal(file.st_size, bytes)) {
    return FailedPrecondition("the shared memory has ", file.st_size, " bytes, not ", bytes);
  }
  return MapWhole(std::move(fd), bytes);
}

absl::StatusOr<UniqueFd> ReopenReadOnly(int fd) {
  UniqueFd reopened(open(absl::StrCat("/proc/self/fd/", fd).c_str(), O_RDONLY | O_CLOEXEC));
  if (!reopened.valid()) return ErrnoError("cannot open shared memory for reading, through /proc");
  return reopened;
}

absl::StatusOr<Buffer> MapShared(std::span<const FileRange> ranges, Access access) {
  std::size_t total = 0;
  for (const FileRange& range : ranges) total += range.bytes;
  ASSIGN_OR_RETURN(Buffer span, MapAligned(total, PROT_NONE));
  const int protection = access == Access::kReadOnly ? PROT_READ : PROT_READ | PROT_WRITE;
  std::byte* next = span.view.HostBytes().data();
  for (const FileRange& range : ranges) {
    struct stat file{};
    if (fstat(range.fd, &file) != 0) return ErrnoError("cannot inspect shared memory");
    if (range.offset + range.bytes > static_cast<std::uint64_t>(file.st_size)) {
      return FailedPrecondition("the shared memory is smaller than expected");
    }
    if (range.bytes > 0 && mmap(next, range.bytes, protection, MAP_SHARED | MAP_FIXED, range.fd,
                                static_cast<off_t>(range.offset)) == MAP_FAILED) {
      return ErrnoError("cannot map shared memory");
    }
    next += range.bytes;
  }
  return span;
}

void PreferHugePages(const View& memory) {
  const std::span<std::byte> bytes = memory.HostBytes();
  for (std::size_t at = 0; at + kHugePageBytes <= bytes.size(); at += kHugePageBytes) {
    // The kernel collapses only a range that has a page. EAGAIN concerns that range alone, but
    // after any other error it is unlikely that more huge pages can be had.
    if (madvise(&bytes[at], 1, MADV_POPULATE_WRITE) != 0) return;
    if (madvise(&bytes[at], kHugePageBytes, kAdviseCollapse) != 0 && errno != EAGAIN) return;
  }
}

absl::Status Populate(const View& memory) {
  const std::span<std::byte> bytes = memory.HostBytes();
  if (madvise(bytes.data(), bytes.size(), MADV_POPULATE_WRITE) == 0) return absl::OkStatus();
  if (errno != EINVAL) return ErrnoError("cannot reserve " + FormatBytes(bytes.size()));
  std::ranges::fill(bytes, std::byte{0});  // Linux before 5.14 lacks MADV_POPULATE_WRITE.
  return absl::OkStatus();
}

}  // namespace paramd
