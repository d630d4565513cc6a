#include "server/shard/job_memory.h"

#include <algorithm>
#include <iterator>

#include "core/dtype.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::server {

absl::StatusOr<JobMemory> JobMemory::Allocate(Device& device, v1::JobSpec spec,
                                              const Placement& placement, std::uint32_t shard,
                                              const Tiers& tiers) {
  JobMemory memory;
  memory.spec_ = std::move(spec);
  memory.shard_ = shard;
  std::ranges::copy_if(placement.pieces(), std::back_inserter(memory.pieces_),
                       [&](const Piece& piece) { return piece.shard == shard; });
  const Footprint& footprint = placement.footprint(shard);
  ASSIGN_OR_RETURN(memory.weights_, device.AllocateArena(footprint.weight_bytes, tiers.weights,
                                                         /*exportable=*/true));
  ASSIGN_OR_RETURN(memory.state_,
                   device.AllocateArena(footprint.state_bytes, tiers.state, /*exportable=*/false));
  std::vector<kernels::NormSegment> sizes;
  sizes.reserve(memory.pieces_.size());
  for (const Piece& piece : memory.pieces_) sizes.push_back({nullptr, piece.count});
  ASSIGN_OR_RETURN(memory.workspace_, device.Allocate(device.SumSquaresWorkspaceBytes(sizes)));
  memory.owner_ = std::make_shared<std::pair<Owner, Owner>>(memory.weights_.memory.owner,
                                                            memory.state_.memory.owner);
  return memory;
}

std::optional<std::size_t> JobMemory::FindPiece(TensorId tensor) const {
  const auto found = std::ranges::lower_bound(pieces_, tensor, {}, &Piece::tensor);
  if (found == pieces_.end() || found->tensor != tensor) return std::nullopt;
  return found - pieces_.begin();
}

const v1::TensorSpec& JobMemory::TensorAt(std::size_t piece) const {
  return TensorOf(spec_, pieces_[piece].tensor);
}

absl::StatusOr<Extent> JobMemory::Locate(const v1::Range& range, v1::Part part) const {
  RETURN_IF_ERROR(PartDType(spec_, range.tensor(), part).status());
  const std::string& name = TensorOf(spec_, range.tensor()).name();
  const std::optional<std::size_t> index = FindPiece(range.tensor());
  if (!index) return InvalidArgument("shard ", shard_, " holds nothing of ", Quoted(name));
  const Piece& piece = pieces_[*index];
  const std::uint64_t begin = range.offset() - piece.offset;
  if (range.offset() < piece.offset || begin > piece.count || range.count() > piece.count - begin) {
    return InvalidArgument("shard ", shard_, " holds ", piece.count, " elements of ", Quoted(name),
                           " from offset ", piece.offset, ", not ", range.count(), " from offset ",
                           range.offset());
  }
  return Extent{*index, begin, range.count()};
}

v1::DType JobMemory::DTypeOf(std::size_t piece, v1::Part part) const {
  return PartDType(spec_, pieces_[piece].tensor, part).value();
}

bool JobMemory::HasSeparateMaster(std::size_t piece) const {
  return TensorAt(piece).trainable() && TensorAt(piece).dtype() != v1::F32;
}

View JobMemory::Array(const Extent& extent, v1::Part part) const {
  const Piece& piece = pieces_[extent.piece];
  if (part == v1::FIRST_MOMENT) return Floats(piece.first_moment_at, extent);
  if (part == v1::SECOND_MOMENT) return Floats(piece.second_moment_at, extent);
  if (part == v1::MASTER && HasSeparateMaster(extent.piece)) return Floats(piece.master_at, extent);
  const std::size_t size = SizeOf(TensorAt(extent.piece).dtype());
  return weights_.memory.view.Slice(piece.weight_at + (extent.begin * size), extent.count * size);
}

View JobMemory::Gradient(const Extent& extent) const {
  return Floats(pieces_[extent.piece].gradient_at, extent);
}

View JobMemory::Floats(std::uint64_t at, const Extent& extent) const {
  return state_.memory.view.Slice(at + (extent.begin * sizeof(float)),
                                  extent.count * sizeof(float));
}

kernels::ConvertSegment JobMemory::CastMasterToWeight(const Extent& extent) const {
  return {.from = Array(extent, v1::MASTER).KernelArgument(),
          .from_type = kernels::FloatType::kF32,
          .to = Array(extent, v1::WEIGHT).KernelArgument(),
          .to_type = KernelType(TensorAt(extent.piece).dtype()),
          .count = extent.count};
}

}  // namespace paramd::server
