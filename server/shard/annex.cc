#include "server/shard/annex.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "core/headroom.h"
#include "core/mapping.h"
#include "core/placement.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::server {
namespace {

// Sizes are rounded up by at most 3%, so that an array that changes a little fits its old place.
std::uint64_t CapacityFor(std::uint64_t bytes) {
  const std::uint64_t unit = std::max(kPageBytes, std::bit_floor(bytes) / 32);
  return std::max<std::uint64_t>(1, (bytes + unit - 1) / unit) * unit;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Annex>> Annex::Create(std::shared_ptr<Budget> budget) {
  RETURN_IF_ERROR(CheckRoomForDescriptor());
  UniqueFd fd(memfd_create("paramd-annex", MFD_CLOEXEC));
  if (!fd.valid()) return ErrnoError("cannot create shared memory");
  return std::unique_ptr<Annex>(new Annex(std::move(fd), std::move(budget)));
}

absl::StatusOr<std::unique_ptr<Annex>> Annex::Adopt(UniqueFd fd, std::vector<Place> in_use,
                                                    std::shared_ptr<Budget> budget) {
  struct stat file{};
  if (fstat(fd.get(), &file) != 0) return ErrnoError("cannot inspect shared memory");
  const auto size = static_cast<std::uint64_t>(file.st_size);
  std::unique_ptr<Annex> annex(new Annex(std::move(fd), std::move(budget)));
  std::ranges::sort(in_use, {}, &Place::at);
  for (const Place& place : in_use) {
    const std::uint64_t capacity = CapacityFor(place.bytes);
    if (place.at < annex->end_ || place.at > size || capacity > size - place.at) {
      return DataLoss("its annex is damaged");
    }
    annex->Unback(annex->end_, place.at - annex->end_);
    annex->end_ = place.at + capacity;
    annex->backed_bytes_ += capacity;
    annex->budget_->Charge(capacity);
  }
  annex->Unback(annex->end_, size - annex->end_);
  RETURN_IF_ERROR(annex->MapAtLeast(annex->end_));
  return annex;
}

// Buffers keep the earlier mappings alive, and all of them show the same memory.
absl::Status Annex::MapAtLeast(std::uint64_t bytes) {
  if (bytes <= mapping_.view.size()) return absl::OkStatus();
  const FileRange whole{fd(), 0, std::bit_ceil(bytes)};
  if (ftruncate(fd(), static_cast<off_t>(whole.bytes)) != 0) {
    return ErrnoError("cannot enlarge shared memory");
  }
  ASSIGN_OR_RETURN(mapping_, MapShared({&whole, 1}, Access::kReadWrite));
  return absl::OkStatus();
}

absl::StatusOr<Annex::Place> Annex::Allocate(std::uint64_t bytes) {
  const std::uint64_t capacity = CapacityFor(bytes);
  for (Spares* spares : {&stale_, &fresh_}) {
    if (const auto spare = spares->extract(capacity)) return Place{spare.mapped(), bytes};
  }
  if (!budget_->Take(capacity)) {
    GiveBack(stale_);
    GiveBack(fresh_);
    if (!budget_->Take(capacity)) {
      return ResourceExhausted("a shard has no room for ", FormatBytes(capacity),
                               " more of changed weights and optimizer state, beside the ",
                               FormatBytes(backed_bytes_), " that it has; raise --memory-limit");
    }
  }
  const auto hole = holes_.extract(capacity);
  const std::uint64_t at = hole ? hole.mapped() : end_;
  absl::Status status = MapAtLeast(at + capacity);
  if (status.ok()) status = Populate(At({at, capacity}).view);
  if (!status.ok()) {
    Unback(at, capacity);
    budget_->Return(capacity);
    return status;
  }
  end_ = std::max(end_, at + capacity);
  backed_bytes_ += capacity;
  return Place{at, bytes};
}

void Annex::Free(Place place) { fresh_.emplace(CapacityFor(place.bytes), place.at); }

void Annex::Trim() {
  GiveBack(stale_);
  stale_.swap(fresh_);
}

void Annex::GiveBack(Spares& spares) {
  for (const auto& [capacity, at] : spares) {
    Unback(at, capacity);
    budget_->Return(capacity);
    backed_bytes_ -= capacity;
  }
  holes_.merge(spares);
}

void Annex::Unback(std::uint64_t at, std::uint64_t bytes) const {
  if (bytes == 0) return;
  fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(at),
            static_cast<off_t>(bytes));
}

}  // namespace paramd::server
