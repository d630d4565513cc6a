#include "server/shard/ledger.h"

#include "core/status.h"
#include "core/text.h"

namespace paramd::server {

bool Ledger::Admit(const v1::FrameHeader& frame) {
  const std::uint32_t sender = frame.scatter().slot();
  const bool is_relayed = !frame.ranges().empty() && !frame.ranges(0).gradients().empty();
  if (!frames_.emplace(is_relayed, sender, frame.scatter().sequence()).second) return false;
  for (const v1::Range& range : frame.ranges()) {
    if (!is_relayed) ++chunks_by_slot_[sender];
    for (const auto& [slot, count] : range.gradients()) chunks_by_slot_[slot] += count;
  }
  return true;
}

void Ledger::Forget(const Extent& whole) {
  for (std::uint64_t begin = 0; begin < whole.count; begin += kChunkElements) {
    touched_.erase(std::pair(whole.piece, begin));
  }
}

absl::Status Ledger::Audit(absl::Span<const std::uint64_t> chunk_counts, const Layout& layout,
                           std::span<const std::size_t> pieces) const {
  if (!chunks_by_slot_.empty() && chunks_by_slot_.rbegin()->first >= chunk_counts.size()) {
    return DataLoss("gradients came for slot ", chunks_by_slot_.rbegin()->first,
                    ", but the step has ", chunk_counts.size(), " slots");
  }
  for (std::uint32_t slot = 0; slot < chunk_counts.size(); ++slot) {
    const auto found = chunks_by_slot_.find(slot);
    const std::uint64_t arrived = found == chunks_by_slot_.end() ? 0 : found->second;
    if (arrived != chunk_counts[slot]) {
      return DataLoss("slot ", slot, " sent ", chunk_counts[slot], " chunks, but ", arrived,
                      " arrived");
    }
  }
  std::size_t expected = 0;
  for (const std::size_t piece : pieces) {
    for (std::uint64_t begin = 0; begin < layout.Whole(piece).count; begin += kChunkElements) {
      if (!touched_.contains(std::pair(piece, begin))) {
        return DataLoss("the gradient of ", Quoted(layout.TensorAt(piece).name()),
                        " is incomplete");
      }
      ++expected;
    }
  }
  if (expected != touched_.size()) return DataLoss("gradients came that no slot reported");
  return absl::OkStatus();
}

}  // namespace paramd::server
