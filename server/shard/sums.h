#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "core/edits.h"
#include "paramd/v1/control.pb.h"
#include "server/shard/job_memory.h"

namespace paramd::server {

// Measures and edits a copy's gradient sums, while no gradient is added to them. Each call waits
// for its work. Not thread-safe.
class Sums {
 public:
  // The arguments must outlive this.
  Sums(const Device& device, Stream& stream, const JobMemory& memory)
      : device_(device), stream_(stream), memory_(memory), squares_(memory.pieces().size()) {}

  // Returns a partial norm for each of the pieces, as the edits would clamp them.
  absl::StatusOr<std::vector<double>> Measure(std::span<const std::size_t> pieces,
                                              kernels::VectorNorm norm, const GradientEdits& edits);

  // Clamps the pieces, and fills in the squares of a Seal's answer. The update scales them.
  absl::Status Seal(std::span<const std::size_t> pieces, const GradientEdits& edits,
                    v1::ShardMessage::Answer& answer);

  // Clamps and scales the pieces.
  absl::Status Edit(std::span<const std::size_t> pieces, const GradientEdits& edits);

  // Call this before the sums change in any other way.
  void Forget() { std::ranges::fill(squares_, std::nullopt); }

 private:
  absl::Status Rescale(std::span<const std::size_t> pieces, const GradientEdits& edits,
                       bool scales);

  const Device& device_;
  Stream& stream_;
  const JobMemory& memory_;
  // By piece. A loop that clips has measured them already, and the seal need not do so again.
  std::vector<std::optional<double>> squares_;
};

}  // namespace paramd::server
