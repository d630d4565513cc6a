#include "server/shard/layout.h"

#include <algorithm>

#include "core/dtype.h"
#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::server {
namespace {

absl::Status CheckSlot(std::uint32_t slot) {
  return slot < kMaxSlots ? absl::OkStatus() : InvalidArgument("there is no slot ", slot);
}

}  // namespace

absl::Status CheckSameJob(const v1::Stamp& asked, const v1::Stamp& held) {
  const bool is_same = asked.job_id() == held.job_id() && asked.epoch().id() == held.epoch().id() &&
                       asked.epoch().number() == held.epoch().number();
  return is_same ? absl::OkStatus() : Aborted("the request is for another job or epoch");
}

Layout::Layout(v1::JobSpec spec, std::uint32_t shard, std::uint32_t shard_count)
    : spec_(std::move(spec)), shard_(shard), shard_count_(shard_count) {
  const Placement placement(spec_, shard_count);
  footprint_ = placement.footprint(shard);
  std::ranges::copy_if(placement.pieces(), std::back_inserter(pieces_),
                       [&](const Piece& piece) { return piece.shard == shard; });
}

std::optional<std::size_t> Layout::FindPiece(TensorId tensor) const {
  const auto found = std::ranges::lower_bound(pieces_, tensor, {}, &Piece::tensor);
  if (found == pieces_.end() || found->tensor != tensor) return std::nullopt;
  return found - pieces_.begin();
}

const v1::TensorSpec& Layout::TensorAt(std::size_t piece) const {
  return TensorOf(spec_, pieces_[piece].tensor);
}

absl::StatusOr<Extent> Layout::Locate(const v1::Range& range, v1::Part part) const {
  RETURN_IF_ERROR(PartDType(spec_, range.tensor(), part).status());
  const std::string& name = TensorOf(spec_, range.tensor()).name();
  const std::optional<std::size_t> index = FindPiece(range.tensor());
  if (!index) return InvalidArgument("shard ", shard_, " holds nothing of ", Quoted(name));
  if (IsState(part) != (range.state_bytes() > 0) || range.state_bytes() > kMaxStateBytes) {
    return InvalidArgument("that part of ", Quoted(name), " cannot have ", range.state_bytes(),
                           " bytes of state");
  }
  const Piece& whole = pieces_[*index];
  const StateShare piece = IsState(part) ? ShareOf(spec_, whole, range.state_bytes())
                                         : StateShare{whole.offset, whole.count};
  const std::uint64_t begin = range.offset() - piece.offset;
  if (range.offset() < piece.offset || begin > piece.count || range.count() > piece.count - begin) {
    return InvalidArgument("shard ", shard_, " holds ", piece.count, " elements of ", Quoted(name),
                           " from offset ", piece.offset, ", not ", range.count(), " from offset ",
                           range.offset());
  }
  return Extent{*index, begin, range.count()};
}

absl::StatusOr<std::vector<Extent>> Layout::LocateChunks(const v1::FrameHeader& scatter) const {
  if (!FloatTypeOf(scatter.dtype())) {
    return InvalidArgument("a gradient cannot be ", DTypeName(scatter.dtype()));
  }
  RETURN_IF_ERROR(CheckSlot(scatter.scatter().slot()));
  std::vector<Extent> chunks;
  for (const v1::Range& range : scatter.ranges()) {
    ASSIGN_OR_RETURN(const Extent chunk, Locate(range, v1::WEIGHT));
    const v1::TensorSpec& tensor = TensorAt(chunk.piece);
    if (!tensor.trainable()) {
      return InvalidArgument(Quoted(tensor.name()), " is frozen, and takes no gradient");
    }
    const std::uint64_t rest = Whole(chunk.piece).count - chunk.begin;
    if (chunk.begin % kChunkElements != 0 || rest == 0 ||
        chunk.count != std::min(kChunkElements, rest)) {
      return InvalidArgument(range.count(), " elements from offset ", range.offset(), " of ",
                             Quoted(tensor.name()), " are not one whole chunk");
    }
    for (const auto& [slot, count] : range.gradients()) RETURN_IF_ERROR(CheckSlot(slot));
    chunks.push_back(chunk);
  }
  return chunks;
}

View Layout::WeightsIn(View weights, const Extent& extent) const {
  const std::size_t size = SizeOf(TensorAt(extent.piece).dtype());
  return weights.Slice(pieces_[extent.piece].weight_at + (extent.begin * size),
                       extent.count * size);
}

View Layout::SumsIn(View sums, const Extent& extent) const {
  return sums.Slice(pieces_[extent.piece].gradient_at + (extent.begin * sizeof(float)),
                    extent.count * sizeof(float));
}

}  // namespace paramd::server
