// Which shard holds which elements, and where in its memory. This is a pure function of the spec
// and the shard count, so trainers and shards each compute it and never exchange it. Any change to
// it must raise kProtocol.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/spec.h"

namespace paramd {

// A piece moves in chunks of this many elements, counted from its start: 1 MiB of fp32.
inline constexpr std::uint64_t kChunkElements = std::uint64_t{256} * 1024;

// The pieces of a split tensor start on a boundary of this many bytes, both in the tensor and in
// their arenas, so that a trainer can map them side by side.
inline constexpr std::uint64_t kPageBytes = 4096;

// The contiguous elements of one tensor that one shard holds.
struct Piece {
  TensorId tensor = 0;
  std::uint32_t shard = 0;
  std::uint64_t offset = 0;  // In elements.
  std::uint64_t count = 0;
  // Byte offsets. The weight is among the shard's weights, the gradient among its sums, and the
  // rest in its state.
  std::uint64_t weight_at = 0;
  std::uint64_t master_at = 0;  // For a trainable 16-bit tensor; an fp32 weight is its own master.
  std::uint64_t gradient_at = 0;
  std::uint64_t first_moment_at = 0;
  std::uint64_t second_moment_at = 0;
};

// The bytes of a tensor's state that lie with one of its pieces.
struct StateShare {
  std::uint64_t offset = 0;
  std::uint64_t count = 0;
  std::uint64_t state_bytes = 0;  // The size of the whole state.
};

// Cuts a state in the same proportions as its tensor.
StateShare ShareOf(const v1::JobSpec& spec, const Piece& piece, std::uint64_t state_bytes);

struct Footprint {
  std::uint64_t weight_bytes = 0;
  std::uint64_t state_bytes = 0;  // The masters and the moments.
  std::uint64_t sum_bytes = 0;

  std::uint64_t total() const { return weight_bytes + state_bytes + sum_bytes; }
};

class Placement {
 public:
  // `spec` must be valid, and `shard_count` at least 1.
  Placement(const v1::JobSpec& spec, std::uint32_t shard_count);

  // The pieces are sorted by offset, and no shard has two. An empty tensor has none.
  std::span<const Piece> PiecesOf(TensorId tensor) const;

  std::span<const Piece> pieces() const { return pieces_; }
  const Footprint& footprint(std::uint32_t shard) const { return footprints_[shard]; }

 private:
  void Place(const v1::JobSpec& spec, Piece piece, bool split);

  std::vector<Piece> pieces_;
  // Where each tensor's pieces begin, followed by the total.
  std::vector<std::size_t> first_piece_;
  std::vector<Footprint> footprints_;
};

}  // namespace paramd
