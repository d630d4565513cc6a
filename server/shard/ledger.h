#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "server/shard/job_memory.h"

namespace paramd::server {

// What one attempt's gradient sums hold. A chunk that is not listed holds leftovers, which its
// first gradient overwrites, so dropping the sums is just starting a new ledger.
class Ledger {
 public:
  // False, and nothing is counted, if the slot has sent this frame before.
  bool Admit(std::uint32_t slot, std::uint64_t sequence, std::size_t chunks);

  // True if this is the chunk's first gradient.
  bool Touch(const Extent& chunk) { return touched_.emplace(chunk.piece, chunk.begin).second; }

  // Checks that each slot sent as many chunks as it says, and that the sums cover exactly `pieces`.
  absl::Status Audit(absl::Span<const std::uint64_t> chunk_counts, const JobMemory& memory,
                     std::span<const std::size_t> pieces) const;

 private:
  absl::flat_hash_set<std::pair<std::uint32_t, std::uint64_t>> frames_;
  absl::flat_hash_set<std::pair<std::size_t, std::uint64_t>> touched_;
  std::map<std::uint32_t, std::uint64_t> chunks_by_slot_;
};

}  // namespace paramd::server
