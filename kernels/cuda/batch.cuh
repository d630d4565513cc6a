// Runs one kernel over many segments. The segments travel as the kernel's parameter, so a launch
// needs no allocation and no copy; they are cut into tiles, which the blocks take in turn.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstddef>
#include <vector>

#include "kernels/cuda/floats.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/optimizer.h"

namespace paramd::kernels::cuda {

// Returns how many blocks a GPU can hold at once.
constexpr unsigned MaxBlocks(int multiprocessors) {
  return 8 * static_cast<unsigned>(multiprocessors);
}

template <typename Segment>
struct Batch {
  // Leaves room for other parameters in the 4 KiB that every driver allows.
  static constexpr int kCapacity = 4000 / (sizeof(Segment) + sizeof(std::size_t));

  Segment segments[kCapacity];
  std::size_t first_tile[kCapacity + 1];  // Each segment's first tile, followed by the total.
  int size;
};

// Launches `kernel` on as few batches as hold the segments, each with at most `most_blocks`.
template <typename Segment, typename Kernel, typename... Arguments>
cudaError_t LaunchBatches(Kernel kernel, const std::vector<Segment>& segments,
                          std::size_t most_blocks, Queue queue, const Arguments&... arguments) {
  for (auto next = segments.begin(); next != segments.end();) {
    Batch<Segment> batch{};
    std::size_t tiles = 0;
    for (; next != segments.end() && batch.size < Batch<Segment>::kCapacity; ++next) {
      tiles += CountTiles(next->count);
      batch.segments[batch.size] = *next;
      batch.first_tile[++batch.size] = tiles;
    }
    const cudaError_t error =
        Launch(kernel, std::min(tiles, most_blocks), queue, batch, arguments...);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

// Calls `visit(segment, begin, end)` for each of this block's tiles.
template <typename Segment, typename Visit>
__device__ void ForEachTile(const Batch<Segment>& batch, const Visit& visit) {
  int index = 0;
  for (std::size_t tile = blockIdx.x; tile < batch.first_tile[batch.size]; tile += gridDim.x) {
    while (tile >= batch.first_tile[index + 1]) ++index;
    const Segment segment = batch.segments[index];
    const std::size_t begin = (tile - batch.first_tile[index]) * kTileElements;
    visit(segment, begin,
          segment.count - begin < kTileElements ? segment.count : begin + kTileElements);
  }
}

// Calls `work.Run<Width>(segment, index)` on this thread's share of a tile's elements: at the full
// width where `work.IsVectorized(segment)`, and one at a time for the rest.
template <typename Segment, typename Work>
__device__ void ForEachElementOfTile(const Segment& segment, std::size_t begin, std::size_t end,
                                     Work& work) {
  const std::size_t vectors_end = Work::IsVectorized(segment) ? end - end % kVectorWidth : begin;
  for (std::size_t i = begin + threadIdx.x * kVectorWidth; i < vectors_end;
       i += kBlockThreads * kVectorWidth) {
    work.template Run<kVectorWidth>(segment, i);
  }
  for (std::size_t i = vectors_end + threadIdx.x; i < end; i += kBlockThreads) {
    work.template Run<1>(segment, i);
  }
}

template <typename Segment, typename Work>
__device__ void ForEachElement(const Batch<Segment>& batch, Work& work) {
  ForEachTile(batch, [&](const Segment& segment, std::size_t begin, std::size_t end) {
    ForEachElementOfTile(segment, begin, end, work);
  });
}

}  // namespace paramd::kernels::cuda
