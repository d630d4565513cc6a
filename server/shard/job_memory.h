#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "core/device.h"
#include "paramd/v1/record.pb.h"
#include "server/shard/layout.h"

namespace paramd::server {

// The memory of one shard of one job: the arenas of the weights, the state and the update's
// journal, and where each array lies in them. Immutable.
class JobMemory : public Layout {
 public:
  // The label's Allocate must be valid, and name its shard. Allocate sets the label's lanes.
  static absl::StatusOr<JobMemory> Allocate(Device& device, v1::CopyLabel& label);
  // Takes over the arenas whose lasting_fds() a predecessor left.
  static absl::StatusOr<JobMemory> Adopt(Device& device, const v1::CopyLabel& label,
                                         std::vector<UniqueFd> fds);

  // The descriptors that keep the arenas alive, or why there are none.
  absl::StatusOr<std::vector<int>> lasting_fds() const;

  const Arena& weights() const { return weights_; }

  // The remaining functions require a part that the tensor has.
  v1::DType DTypeOf(std::size_t piece, v1::Part part) const;
  // The part must be neither a state nor a draft, which lie in the annex.
  View Array(const Extent& extent, v1::Part part) const;

  // The master and the moments.
  std::span<const v1::Part> SavedParts(std::size_t piece) const;

  // Whether the weight is a 16-bit copy of a separate master.
  bool HasSeparateMaster(std::size_t piece) const;
  kernels::ConvertSegment CastMasterToWeight(const Extent& extent) const;
  kernels::ConvertSegment CastWeightToMaster(const Extent& extent) const;

  // The workspace is large enough to measure all the gradients.
  View workspace() const { return workspace_.view; }

  kernels::Journal journal() const;
  // The marks of all the trainable pieces' tiles, and of one's.
  View marks() const;
  kernels::TileMark* MarksOf(std::size_t piece) const;

  // Keeps the weights, the state and the sums alive.
  Owner owner() const { return owner_; }

 private:
  using MakeArena = absl::FunctionRef<absl::StatusOr<Arena>(std::size_t, Tier, bool exportable)>;

  explicit JobMemory(const v1::Command::Allocate& allocate);

  absl::Status MakeArenas(Device& device, const v1::CopyLabel& label, MakeArena make);

  std::uint64_t trainable_elements_ = 0;
  std::vector<std::size_t> first_tile_;  // Each piece's first mark, followed by the total.
  std::size_t lanes_ = 0;
  Arena weights_;
  Arena state_;
  Arena journal_;  // The lanes, and then the marks.
  // They lie at the end of the state's arena, or of the journal's if the state alone is offloaded.
  Buffer sums_;
  Buffer workspace_;
  Owner owner_;
};

}  // namespace paramd::server
