#include "core/placement.h"

#include <algorithm>

#include "absl/numeric/int128.h"
#include "core/dtype.h"

namespace paramd {
namespace {

constexpr std::uint64_t kCacheLineBytes = 64;
// This many elements are a whole number of pages in any dtype.
constexpr std::uint64_t kSplitUnitElements = kPageBytes;
// A tensor that is too small to give every shard this much uses only some of the shards.
constexpr std::uint64_t kMinPieceElements = 8 * kSplitUnitElements;
// Padding between a piece's arrays. The update walks them together, and if they lie a power of two
// apart, they compete for the same cache sets and memory banks. The update then takes 60% longer.
constexpr std::uint64_t kStaggerBytes = (2 * kPageBytes) + (4 * kCacheLineBytes);

std::uint64_t RoundUp(std::uint64_t value, std::uint64_t unit) {
  return (value + unit - 1) / unit * unit;
}

// Returns the offset of `bytes` more bytes in an arena of size `used`, and grows it.
std::uint64_t Reserve(std::uint64_t& used, std::uint64_t bytes, std::uint64_t alignment) {
  const std::uint64_t at = RoundUp(used, alignment);
  used = at + bytes;
  return at;
}

}  // namespace

StateShare ShareOf(const v1::JobSpec& spec, const Piece& piece, std::uint64_t state_bytes) {
  const std::uint64_t elements = ElementCount(TensorOf(spec, piece.tensor));
  const auto place = [&](std::uint64_t element) {
    return absl::Uint128Low64(absl::uint128(state_bytes) * element / elements);
  };
  const std::uint64_t offset = place(piece.offset);
  return {offset, place(piece.offset + piece.count) - offset, state_bytes};
}

Placement::Placement(const v1::JobSpec& spec, std::uint32_t shard_count)
    : footprints_(shard_count) {
  for (TensorId tensor = 0; tensor < static_cast<TensorId>(spec.tensors_size()); ++tensor) {
    first_piece_.push_back(pieces_.size());
    const std::uint64_t elements = ElementCount(TensorOf(spec, tensor));
    if (elements == 0) continue;
    const std::uint64_t piece_count =
        elements < kChunkElements
            ? 1
            : std::min<std::uint64_t>(shard_count, elements / kMinPieceElements);
    const auto lightest = static_cast<std::uint64_t>(
        std::ranges::min_element(footprints_, {}, &Footprint::total) - footprints_.begin());
    const std::uint64_t units = RoundUp(elements, kSplitUnitElements) / kSplitUnitElements;
    const auto boundary = [&](std::uint64_t i) {
      return std::min(elements, RoundUp(units * i, piece_count) / piece_count * kSplitUnitElements);
    };
    for (std::uint64_t i = 0; i < piece_count; ++i) {
      Place(spec,
            {.tensor = tensor,
             .shard = static_cast<std::uint32_t>((lightest + i) % shard_count),
             .offset = boundary(i),
             .count = boundary(i + 1) - boundary(i)},
            piece_count > 1);
    }
  }
  first_piece_.push_back(pieces_.size());
}

void Placement::Place(const v1::JobSpec& spec, Piece piece, bool split) {
  const v1::TensorSpec& tensor = TensorOf(spec, piece.tensor);
  Footprint& used = footprints_[piece.shard];
  piece.weight_at = Reserve(used.weight_bytes, piece.count * SizeOf(tensor.dtype()),
                            split ? kPageBytes : kCacheLineBytes);
  if (tensor.trainable()) {
    const std::uint64_t bytes = piece.count * sizeof(float);
    const std::uint64_t stagger = piece.count >= kChunkElements ? kStaggerBytes : 0;
    // The state ends on a whole line, so that the sums can follow it.
    const auto reserve_state = [&] {
      used.state_bytes += stagger;
      return Reserve(used.state_bytes, RoundUp(bytes, kCacheLineBytes), kCacheLineBytes);
    };
    const int moments = MomentCount(spec, tensor);
    if (tensor.dtype() != v1::F32) piece.master_at = reserve_state();
    if (moments >= 1) piece.first_moment_at = reserve_state();
    if (moments >= 2) piece.second_moment_at = reserve_state();
    used.sum_bytes += stagger;
    piece.gradient_at = Reserve(used.sum_bytes, bytes, kCacheLineBytes);
  }
  pieces_.push_back(piece);
}

std::span<const Piece> Placement::PiecesOf(TensorId tensor) const {
  return pieces().subspan(first_piece_[tensor], first_piece_[tensor + 1] - first_piece_[tensor]);
}

}  // namespace paramd
