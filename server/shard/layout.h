#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "core/placement.h"
#include "core/view.h"
#include "paramd/v1/shard.pb.h"

namespace paramd::server {

// Some elements of one piece, counted from the start of the piece.
struct Extent {
  std::size_t piece = 0;  // An index into Layout::pieces().
  std::uint64_t begin = 0;
  std::uint64_t count = 0;
};

// Fails with ABORTED unless the two stamps are of one job and epoch.
absl::Status CheckSameJob(const v1::Stamp& asked, const v1::Stamp& held);

// One shard's pieces of one job, and which of them a request means. Immutable.
class Layout {
 public:
  // `spec` must be valid, and `shard` below `shard_count`.
  Layout(v1::JobSpec spec, std::uint32_t shard, std::uint32_t shard_count);

  const v1::JobSpec& spec() const { return spec_; }
  std::uint32_t shard() const { return shard_; }
  std::uint32_t shard_count() const { return shard_count_; }
  const Footprint& footprint() const { return footprint_; }

  // The pieces are sorted by tensor.
  std::span<const Piece> pieces() const { return pieces_; }
  std::optional<std::size_t> FindPiece(TensorId tensor) const;
  const v1::TensorSpec& TensorAt(std::size_t piece) const;
  Extent Whole(std::size_t piece) const { return {piece, 0, pieces_[piece].count}; }

  // Checks a request's range, and that the tensor has `part`. The extent of a state counts from the
  // start of the piece's share.
  absl::StatusOr<Extent> Locate(const v1::Range& range, v1::Part part) const;
  // Checks a Scatter, and returns the chunk of each of its ranges.
  absl::StatusOr<std::vector<Extent>> LocateChunks(const v1::FrameHeader& scatter) const;

  // These slice an arena of the footprint's size.
  View WeightsIn(View weights, const Extent& extent) const;
  View SumsIn(View sums, const Extent& extent) const;

 private:
  v1::JobSpec spec_;
  std::uint32_t shard_;
  std::uint32_t shard_count_;
  std::vector<Piece> pieces_;
  Footprint footprint_;
};

}  // namespace paramd::server
