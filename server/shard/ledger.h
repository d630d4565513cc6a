#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "server/shard/layout.h"

namespace paramd::server {

// Records which gradients one attempt's sums hold. A chunk that is not listed holds stale values,
// which its first gradient overwrites, so starting a new ledger drops the sums.
class Ledger {
 public:
  // Counts a Scatter's chunks for its slot, or if they are a relay's, for the slots that they hold.
  // Returns false, and counts nothing, if the frame has come before.
  bool Admit(const v1::FrameHeader& frame);

  // Marks the chunk as having a gradient. Returns true if this is its first.
  bool Touch(const Extent& chunk) { return touched_.emplace(chunk.piece, chunk.begin).second; }

  // Drops the piece's sum, so that its next gradient is its first.
  void Forget(const Extent& whole);

  // Checks that each slot sent as many chunks as it says, and that the sums cover exactly `pieces`.
  absl::Status Audit(absl::Span<const std::uint64_t> chunk_counts, const Layout& layout,
                     std::span<const std::size_t> pieces) const;

 private:
  // Whether a relay sent the frame, the sender's number, and the frame's.
  absl::flat_hash_set<std::tuple<bool, std::uint32_t, std::uint64_t>> frames_;
  absl::flat_hash_set<std::pair<std::size_t, std::uint64_t>> touched_;
  std::map<std::uint32_t, std::uint64_t> chunks_by_slot_;
};

}  // namespace paramd::server
