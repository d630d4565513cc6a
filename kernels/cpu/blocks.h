// Cuts a list of segments into the blocks that threads claim.
//
// The segments are laid end to end and cut at fixed distances, so a block is part of one large
// segment or many small ones. The cuts depend on the segments' sizes alone.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <limits>
#include <span>

#include "kernels/cpu/thread_pool.h"

namespace paramd::kernels::cpu {

inline constexpr std::size_t kBlockElements = std::size_t{1} << 17;

// Waking a thread pays off only if there is this much work for it.
inline constexpr std::size_t kBlocksPerThread = 4;

// A segment's length in the layout. Padding keeps the cuts a whole number of vectors from its
// start, and charges a tiny segment for its overhead.
constexpr std::size_t PaddedCount(std::size_t count) { return (count + 63) / 64 * 64; }

template <typename Segment>
std::size_t CountBlocks(std::span<const Segment> segments) {
  std::size_t elements = 0;
  for (const Segment& segment : segments) elements += PaddedCount(segment.count);
  return (elements + kBlockElements - 1) / kBlockElements;
}

// Returns how many threads that many blocks can keep busy.
constexpr std::size_t UsefulThreads(std::size_t blocks) {
  return (blocks + kBlocksPerThread - 1) / kBlocksPerThread;
}

// Calls `visit(worker, block, segment, begin, end)` for ranges that cover every element once. The
// ranges of one block are visited in order, by one thread. Each thread has its own number `worker`,
// which is below `most_workers`.
template <typename Segment, typename Visit>
void ShareRanges(std::span<const Segment> segments, ThreadPool& pool, std::size_t most_workers,
                 const Visit& visit) {
  const std::size_t blocks = CountBlocks(segments);
  if (blocks == 0) return;
  std::atomic<std::size_t> next_block = 0;
  std::atomic<std::size_t> next_worker = 0;

  pool.Share(std::min(UsefulThreads(blocks), most_workers) - 1, [&] {
    const std::size_t worker = next_worker++;
    // A thread gets its blocks in ascending order, so it walks the segments only once.
    auto segment = segments.begin();
    std::size_t segment_start = 0;
    for (std::size_t block = next_block++; block < blocks; block = next_block++) {
      const std::size_t block_start = block * kBlockElements;
      const std::size_t block_end = block_start + kBlockElements;
      for (; segment != segments.end(); ++segment) {
        const std::size_t begin = std::max(block_start, segment_start) - segment_start;
        const std::size_t end = std::min(block_end - segment_start, segment->count);
        if (begin < end) visit(worker, block, *segment, begin, end);
        const std::size_t segment_end = segment_start + PaddedCount(segment->count);
        if (segment_end > block_end) break;
        segment_start = segment_end;
      }
    }
  });
}

// Like ShareRanges on any number of threads, for a `visit(block, segment, begin, end)`.
template <typename Segment, typename Visit>
void ForEachRange(std::span<const Segment> segments, ThreadPool& pool, const Visit& visit) {
  ShareRanges(segments, pool, std::numeric_limits<std::size_t>::max(),
              [&](std::size_t /*worker*/, const auto&... range) { visit(range...); });
}

}  // namespace paramd::kernels::cpu
