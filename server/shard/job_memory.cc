#include "server/shard/job_memory.h"

#include <algorithm>
#include <array>
#include <functional>

#include "core/dtype.h"
#include "core/status.h"

namespace paramd::server {

JobMemory::JobMemory(const v1::Command::Allocate& allocate)
    : Layout(allocate.spec(), allocate.shard(), allocate.shard_count()), first_tile_{0} {
  for (const Piece& piece : pieces()) {
    const std::uint64_t trainable = TensorOf(spec(), piece.tensor).trainable() ? piece.count : 0;
    trainable_elements_ += trainable;
    first_tile_.push_back(first_tile_.back() + kernels::CountTiles(trainable));
  }
}

absl::StatusOr<JobMemory> JobMemory::Allocate(Device& device, v1::CopyLabel& label) {
  JobMemory memory(label.allocate());
  label.set_journal_lanes(device.JournalLanes(memory.trainable_elements_));
  RETURN_IF_ERROR(
      memory.MakeArenas(device, label, std::bind_front(&Device::AllocateArena, &device)));
  return memory;
}

absl::StatusOr<JobMemory> JobMemory::Adopt(Device& device, const v1::CopyLabel& label,
                                           std::vector<UniqueFd> fds) {
  if (fds.size() != 3 || label.journal_lanes() == 0) return DataLoss("its arenas are missing");
  JobMemory memory(label.allocate());
  auto next = fds.begin();
  RETURN_IF_ERROR(
      memory.MakeArenas(device, label, [&](std::size_t bytes, Tier tier, bool exportable) {
        return device.AdoptArena(std::move(*next++), bytes, tier, exportable);
      }));
  return memory;
}

absl::Status JobMemory::MakeArenas(Device& device, const v1::CopyLabel& label, MakeArena make) {
  const auto tier = [](bool on_gpu) { return on_gpu ? Tier::kDevice : Tier::kPinnedHost; };
  const bool is_primary = label.allocate().standby_of() == 0;
  lanes_ = label.journal_lanes();
  const std::size_t journal_bytes =
      (lanes_ * kernels::kLaneBytes) + (first_tile_.back() * sizeof(kernels::TileMark));
  ASSIGN_OR_RETURN(weights_, make(footprint().weight_bytes, tier(label.weights_on_gpu()),
                                  /*exportable=*/is_primary));
  const bool sums_are_apart = label.sums_on_gpu() != label.state_on_gpu();
  const std::size_t sums_at =
      sums_are_apart ? ((journal_bytes / kPageBytes) + 1) * kPageBytes : footprint().state_bytes;
  const std::size_t sums_end = sums_at + footprint().sum_bytes;
  ASSIGN_OR_RETURN(state_, make(sums_are_apart ? footprint().state_bytes : sums_end,
                                tier(label.state_on_gpu()), /*exportable=*/false));
  ASSIGN_OR_RETURN(journal_, make(sums_are_apart ? sums_end : journal_bytes, Tier::kDevice,
                                  /*exportable=*/false));
  sums_ = (sums_are_apart ? journal_ : state_).memory.Slice(sums_at, footprint().sum_bytes);
  std::vector<kernels::NormSegment> sizes;
  sizes.reserve(pieces().size());
  for (const Piece& piece : pieces()) sizes.push_back({nullptr, piece.count});
  ASSIGN_OR_RETURN(workspace_,
                   device.Allocate(std::max<std::size_t>(1, device.MeasureWorkspaceBytes(sizes))));
  owner_ =
      std::make_shared<std::vector<Buffer>>(std::vector{weights_.memory, state_.memory, sums_});
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int>> JobMemory::lasting_fds() const {
  std::vector<int> fds;
  for (const Arena* arena : {&weights_, &state_, &journal_}) {
    ASSIGN_OR_RETURN(fds.emplace_back(), arena->lasting_fd);
  }
  return fds;
}

kernels::Journal JobMemory::journal() const {
  return {journal_.memory.view.KernelArgument<float>(), lanes_};
}

View JobMemory::marks() const {
  return journal_.memory.view.Slice(lanes_ * kernels::kLaneBytes,
                                    first_tile_.back() * sizeof(kernels::TileMark));
}

kernels::TileMark* JobMemory::MarksOf(std::size_t piece) const {
  return marks().KernelArgument<kernels::TileMark>() + first_tile_[piece];
}

v1::DType JobMemory::DTypeOf(std::size_t piece, v1::Part part) const {
  return PartDType(spec(), pieces()[piece].tensor, part).value();
}

std::span<const v1::Part> JobMemory::SavedParts(std::size_t piece) const {
  static constexpr std::array kParts = {v1::MASTER, v1::FIRST_MOMENT, v1::SECOND_MOMENT};
  return std::span(kParts).first(1 + MomentCount(spec(), TensorAt(piece)));
}

bool JobMemory::HasSeparateMaster(std::size_t piece) const {
  return TensorAt(piece).trainable() && TensorAt(piece).dtype() != v1::F32;
}

View JobMemory::Array(const Extent& extent, v1::Part part) const {
  const Piece& piece = pieces()[extent.piece];
  const auto floats = [&](const Buffer& memory, std::uint64_t at) {
    return memory.view.Slice(at + (extent.begin * sizeof(float)), extent.count * sizeof(float));
  };
  if (part == v1::GRADIENT) return SumsIn(sums_.view, extent);
  if (part == v1::FIRST_MOMENT) return floats(state_.memory, piece.first_moment_at);
  if (part == v1::SECOND_MOMENT) return floats(state_.memory, piece.second_moment_at);
  if (part == v1::MASTER && HasSeparateMaster(extent.piece))
    return floats(state_.memory, piece.master_at);
  return WeightsIn(weights_.memory.view, extent);
}

kernels::ConvertSegment JobMemory::CastWeightToMaster(const Extent& extent) const {
  return {.from = Array(extent, v1::WEIGHT).KernelArgument(),
          .from_type = KernelType(TensorAt(extent.piece).dtype()),
          .to = Array(extent, v1::MASTER).KernelArgument(),
          .to_type = kernels::FloatType::kF32,
          .count = extent.count};
}

kernels::ConvertSegment JobMemory::CastMasterToWeight(const Extent& extent) const {
  return {.from = Array(extent, v1::MASTER).KernelArgument(),
          .from_type = kernels::FloatType::kF32,
          .to = Array(extent, v1::WEIGHT).KernelArgument(),
          .to_type = KernelType(TensorAt(extent.piece).dtype()),
          .count = extent.count};
}

}  // namespace paramd::server
