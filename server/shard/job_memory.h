#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "core/device.h"
#include "core/placement.h"
#include "core/tiers.h"
#include "paramd/v1/shard.pb.h"

namespace paramd::server {

// Some elements of one piece, counted from the start of the piece.
struct Extent {
  std::size_t piece = 0;  // An index into JobMemory::pieces().
  std::uint64_t begin = 0;
  std::uint64_t count = 0;
};

// One shard's pieces of one job: two arenas, and where each array lies in them. Immutable.
class JobMemory {
 public:
  static absl::StatusOr<JobMemory> Allocate(Device& device, v1::JobSpec spec,
                                            const Placement& placement, std::uint32_t shard,
                                            const Tiers& tiers);

  const v1::JobSpec& spec() const { return spec_; }
  const Arena& weights() const { return weights_; }

  // The pieces are sorted by tensor.
  std::span<const Piece> pieces() const { return pieces_; }
  std::optional<std::size_t> FindPiece(TensorId tensor) const;
  const v1::TensorSpec& TensorAt(std::size_t piece) const;
  Extent Whole(std::size_t piece) const { return {piece, 0, pieces_[piece].count}; }

  // Checks a request's range, and that the tensor has `part`.
  absl::StatusOr<Extent> Locate(const v1::Range& range, v1::Part part) const;

  // The remaining functions require a part that the tensor has.
  v1::DType DTypeOf(std::size_t piece, v1::Part part) const;
  View Array(const Extent& extent, v1::Part part) const;
  View Gradient(const Extent& extent) const;

  // Whether the weight is a 16-bit copy of a separate master.
  bool HasSeparateMaster(std::size_t piece) const;
  kernels::ConvertSegment CastMasterToWeight(const Extent& extent) const;

  // The workspace is large enough for the sum of squares of all the gradients.
  View workspace() const { return workspace_.view; }

  // Keeps both arenas alive.
  Owner owner() const { return owner_; }

 private:
  JobMemory() = default;

  View Floats(std::uint64_t at, const Extent& extent) const;

  v1::JobSpec spec_;
  std::uint32_t shard_ = 0;
  std::vector<Piece> pieces_;
  Arena weights_;
  Arena state_;
  Buffer workspace_;
  Owner owner_;
};

}  // namespace paramd::server
