#include "server/shard/logbook.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "core/headroom.h"
#include "core/limits.h"
#include "core/status.h"

namespace paramd::server {
namespace {

// Old contents of this size are worth giving back to the system.
constexpr std::uint64_t kLeastFreedBytes = 64 * kKiB;

// Linux transfers less than was asked for only when the rest has to fail.
absl::Status CheckWhole(ssize_t done, std::size_t wanted, const char* action) {
  if (std::cmp_equal(done, wanted)) return absl::OkStatus();
  return done < 0 ? ErrnoError(action) : ResourceExhausted(action, ": it was cut short");
}

}  // namespace

absl::StatusOr<Logbook> Logbook::Create() {
  RETURN_IF_ERROR(CheckRoomForDescriptor());
  Logbook book{UniqueFd(memfd_create("paramd-logbook", MFD_CLOEXEC))};
  if (!book.fd_.valid()) return ErrnoError("cannot create shared memory");
  RETURN_IF_ERROR(book.Replace(""));
  return book;
}

absl::StatusOr<Logbook> Logbook::Adopt(UniqueFd fd) {
  Logbook book(std::move(fd));
  Place& place = book.place_;
  struct stat file{};
  if (fstat(book.fd(), &file) != 0 || pread(book.fd(), &place, sizeof(place), 0) != sizeof(place) ||
      place.offset < sizeof(place) || std::cmp_greater(place.offset, file.st_size) ||
      place.size > file.st_size - place.offset) {
    return DataLoss("a logbook is damaged");
  }
  return book;
}

absl::Status Logbook::Replace(const std::string& bytes) {
  const Place old = place_;
  const std::uint64_t at = sizeof(Place) + bytes.size() <= old.offset ? sizeof(Place) : old.end();
  RETURN_IF_ERROR(WriteThenMove(bytes, at, {at, bytes.size()}));
  if (old.size >= kLeastFreedBytes) {
    fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(old.offset),
              static_cast<off_t>(old.size));
  }
  return absl::OkStatus();
}

absl::Status Logbook::Append(const std::string& bytes) {
  return WriteThenMove(bytes, place_.end(), {place_.offset, place_.size + bytes.size()});
}

// A kill cannot split the second write, since it lies within one page.
absl::Status Logbook::WriteThenMove(const std::string& bytes, std::uint64_t at,
                                    const Place& place) {
  constexpr const char* kAction = "cannot write to shared memory";
  RETURN_IF_ERROR(CheckWhole(pwrite(fd(), bytes.data(), bytes.size(), static_cast<off_t>(at)),
                             bytes.size(), kAction));
  RETURN_IF_ERROR(CheckWhole(pwrite(fd(), &place, sizeof(place), 0), sizeof(place), kAction));
  place_ = place;
  return absl::OkStatus();
}

absl::StatusOr<std::string> Logbook::Read() const {
  std::string bytes(place_.size, '\0');
  RETURN_IF_ERROR(
      CheckWhole(pread(fd(), bytes.data(), bytes.size(), static_cast<off_t>(place_.offset)),
                 bytes.size(), "cannot read shared memory"));
  return bytes;
}

}  // namespace paramd::server
