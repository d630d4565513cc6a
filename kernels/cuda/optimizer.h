// The optimizer kernels on a GPU. They neither allocate nor synchronize, and take memory of that
// GPU or pinned host memory. All but Measure match the reference bit for bit.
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
cudaError_t Rescale(const std::vector<RescaleSegment>& segments, Queue queue);
cudaError_t Update(const std::vector<UpdateSegment>& segments, Journal journal, Queue queue);
cudaError_t UndoTornTiles(const std::vector<UpdateSegment>& segments, Journal journal, Queue queue);

// How many lanes an update of that many elements should get, on a GPU with an L2 cache of that
// size.
std::size_t JournalLanes(std::size_t elements, int multiprocessors, std::size_t l2_bytes);

// How many doubles of workspace Measure needs.
std::size_t MeasureWorkspace(const std::vector<NormSegment>& segments, int multiprocessors);

// Leaves each segment's partial norm at the start of the workspace. They are the same every time on
// one model of GPU.
cudaError_t Measure(const std::vector<NormSegment>& segments, VectorNorm norm, double* workspace,
                    Queue queue);

}  // namespace paramd::kernels::cuda
