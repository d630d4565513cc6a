#include "core/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>

#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd {
namespace {

constexpr std::size_t kHugePageBytes = 2 * kMiB;

absl::StatusOr<Buffer> MapAnonymous(std::size_t bytes, int protection) {
  const std::size_t length = std::max<std::size_t>(bytes, 1);
  void* address = mmap(nullptr, length, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) return ErrnoError("cannot map " + FormatBytes(bytes));
  return Buffer{View(DeviceId{}, address, bytes),
                Owner(address, [length](void* start) { munmap(start, length); })};
}

}  // namespace

absl::StatusOr<Buffer> MapPrivate(std::size_t bytes) {
  if (bytes < kHugePageBytes) return MapAnonymous(bytes, PROT_READ | PROT_WRITE);
  ASSIGN_OR_RETURN(const Buffer padded,
                   MapAnonymous(bytes + kHugePageBytes, PROT_READ | PROT_WRITE));
  void* start = padded.view.HostBytes().data();
  std::size_t space = padded.view.size();
  std::align(kHugePageBytes, bytes, start, space);
  madvise(start, bytes, MADV_HUGEPAGE);  // This is only a hint, so errors are ignored.
  return padded.Slice(padded.view.size() - space, bytes);
}

absl::StatusOr<SharedMemory> CreateSharedMemory(const char* label, std::size_t bytes,
                                                Access peers) {
  UniqueFd fd(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd.valid()) return ErrnoError("cannot create shared memory");
  if (ftruncate(fd.get(), static_cast<off_t>(bytes)) != 0) {
    return ErrnoError("cannot create " + FormatBytes(bytes) + " of shared memory");
  }
  const FileRange whole{fd.get(), 0, bytes};
  ASSIGN_OR_RETURN(Buffer memory, MapShared({&whole, 1}, Access::kReadWrite));
  const int write_seal = peers == Access::kReadOnly ? F_SEAL_FUTURE_WRITE : 0;
  if (fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | write_seal | F_SEAL_SEAL) != 0) {
    return ErrnoError("cannot seal shared memory");
  }
  return SharedMemory{std::move(memory), std::move(fd)};
}

absl::StatusOr<Buffer> MapShared(std::span<const FileRange> ranges, Access access) {
  std::size_t total = 0;
  for (const FileRange& range : ranges) total += range.bytes;
  ASSIGN_OR_RETURN(Buffer span, MapAnonymous(total, PROT_NONE));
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

absl::Status Populate(const View& memory) {
  const std::span<std::byte> bytes = memory.HostBytes();
  if (madvise(bytes.data(), bytes.size(), MADV_POPULATE_WRITE) == 0) return absl::OkStatus();
  if (errno != EINVAL) return ErrnoError("cannot reserve " + FormatBytes(bytes.size()));
  std::ranges::fill(bytes, std::byte{0});  // Linux before 5.14 lacks MADV_POPULATE_WRITE.
  return absl::OkStatus();
}

}  // namespace paramd
