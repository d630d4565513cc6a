// The journal's steps on the CPU. kernels/optimizer.h describes the protocol.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>

#include "kernels/optimizer.h"

namespace paramd::kernels::cpu {

// Sets a mark after all of this thread's earlier stores, and before all later ones. A killed thread
// stops between two instructions, and every store before that point reaches memory, so only the
// compiler has to be kept from reordering.
inline void SetMark(TileMark& mark, TileMark value) {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  std::atomic_ref(mark).store(value, std::memory_order_relaxed);
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

// Calls `visit(values, saved, count)` for the tile's part of each array that the rule changes, with
// that part's place in `lane`.
template <typename Visit>
void ForEachSavedArray(const UpdateSegment& segment, std::size_t tile, float* lane,
                       const Visit& visit) {
  const std::size_t begin = tile * kTileElements;
  const std::size_t count = std::min(kTileElements, segment.count - begin);
  visit(segment.master + begin, lane, count);
  if (segment.rule.kind == UpdateRule::Kind::kSgd) return;
  visit(segment.first_moment + begin, lane + kTileElements, count);
  if (segment.rule.kind != UpdateRule::Kind::kAdam) return;
  visit(segment.second_moment + begin, lane + 2 * kTileElements, count);
}

}  // namespace paramd::kernels::cpu
