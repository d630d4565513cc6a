// The optimizer kernels on a GPU. They neither allocate nor synchronize, and take memory of that
// GPU or pinned host memory. All but SumSquares match the reference bit for bit.
#pragma once

#include <cstddef>
#include <vector>

#include "kernels/cuda/queue.h"
#include "kernels/optimizer.h"

namespace paramd::kernels::cuda {

cudaError_t Convert(const std::vector<ConvertSegment>& segments, Queue queue);
// Segments may have the very same sum. They are added in order, and the sum is read and written
// once for up to eight of them.
cudaError_t Accumulate(const std::vector<AccumulateSegment>& segments, Queue queue);
cudaError_t Update(const std::vector<UpdateSegment>& segments, Journal journal, Queue queue);
cudaError_t UndoTornTiles(const std::vector<UpdateSegment>& segments, Journal journal, Queue queue);

// How many lanes an update of that many elements should get, on a GPU with an L2 cache of that
// size.
std::size_t JournalLanes(std::size_t elements, int multiprocessors, std::size_t l2_bytes);

// How many doubles of workspace SumSquares needs.
std::size_t SumSquaresWorkspace(int multiprocessors);

// Leaves the sum in workspace[0]. It is finite if and only if every value is, and is the same every
// time on one model of GPU.
cudaError_t SumSquares(const std::vector<NormSegment>& segments, double* workspace, Queue queue);

}  // namespace paramd::kernels::cuda
