#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "server/shard/job_memory.h"

namespace paramd::server {

// Records which gradients one attempt's sums hold. A chunk that is not listed holds stale values,
// which its first gradient overwrites, so starting a new ledger drops the sums.
class Ledger {
 public:
  // Counts a frame. Returns false, and counts nothing, if the slot has sent it before.
  bool Admit(std::uint32_t slot, std::uint64_t sequence, std::size_t chunks);

  // Marks the chunk as having a gradient. Returns true if this is its first.
  bool Touch(const Extent& chunk) { return touched_.emplace(chunk.piece, chunk.begin).second; }

  // Drops the piece's sum, so that its next gradient is its first.
  void Forget(const Extent& whole);

  // Checks that each slot sent as many chunks as it says, and that the sums cover exactly `pieces`.
  absl::Status Audit(absl::Span<const std::uint64_t> chunk_counts, const JobMemory& memory,
                     std::span<const std::size_t> pieces) const;

 private:
  absl::flat_hash_set<std::pair<std::uint32_t, std::uint64_t>> frames_;
  absl::flat_hash_set<std::pair<std::size_t, std::uint64_t>> touched_;
  std::map<std::uint32_t, std::uint64_t> chunks_by_slot_;
};

}  // namespace paramd::server
