#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "core/unique_fd.h"
#include "core/view.h"
#include "server/shard/budget.h"

namespace paramd::server {

// Lasting host memory for arrays whose sizes are not known when a copy is allocated. It is one
// sparse file, of which only the places in use are backed. Not thread-safe.
class Annex {
 public:
  struct Place {
    std::uint64_t at = 0;
    std::uint64_t bytes = 0;
  };

  static absl::StatusOr<std::unique_ptr<Annex>> Create(std::shared_ptr<Budget> budget);
  // Takes over what a predecessor left, and frees all of it but `in_use`.
  static absl::StatusOr<std::unique_ptr<Annex>> Adopt(UniqueFd fd, std::vector<Place> in_use,
                                                      std::shared_ptr<Budget> budget);
  Annex(const Annex&) = delete;
  Annex& operator=(const Annex&) = delete;
  ~Annex() { budget_->Return(backed_bytes_); }

  // The contents are arbitrary.
  absl::StatusOr<Place> Allocate(std::uint64_t bytes);
  // The place stays backed for now, since the next step will probably want one like it.
  void Free(Place place);
  // Gives back the memory of the places that have been free since the last call.
  void Trim();

  Buffer At(Place place) const { return mapping_.Slice(place.at, place.bytes); }
  int fd() const { return fd_.get(); }
  std::uint64_t backed_bytes() const { return backed_bytes_; }

 private:
  using Spares = std::multimap<std::uint64_t, std::uint64_t>;  // Offsets, by capacity.

  Annex(UniqueFd fd, std::shared_ptr<Budget> budget)
      : fd_(std::move(fd)), budget_(std::move(budget)) {}

  absl::Status MapAtLeast(std::uint64_t bytes);
  void Unback(std::uint64_t at, std::uint64_t bytes) const;
  void GiveBack(Spares& spares);

  const UniqueFd fd_;
  const std::shared_ptr<Budget> budget_;
  Buffer mapping_;
  std::uint64_t end_ = 0;  // No place has ever reached past this.
  std::uint64_t backed_bytes_ = 0;
  Spares fresh_;  // These are backed, and were freed since the last Trim.
  Spares stale_;  // These are backed too.
  Spares holes_;
};

}  // namespace paramd::server
