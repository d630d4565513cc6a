// The optimizer kernels on the CPU: threaded, and dispatched at run time to the best SIMD target.
// They allocate nothing, and their results do not depend on the number of threads.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/cpu/thread_pool.h"
#include "kernels/optimizer.h"

namespace paramd::kernels::cpu {

void Convert(std::span<const ConvertSegment> segments, ThreadPool& pool);
void Accumulate(std::span<const AccumulateSegment> segments, ThreadPool& pool);
void Rescale(std::span<const RescaleSegment> segments, ThreadPool& pool);
void Update(std::span<const UpdateSegment> segments, Journal journal, ThreadPool& pool);
void UndoTornTiles(std::span<const UpdateSegment> segments, Journal journal);

// How many lanes an update of that many elements can use.
std::size_t JournalLanes(std::size_t elements, const ThreadPool& pool);

// How many doubles of workspace Measure needs.
std::size_t MeasureWorkspace(std::span<const NormSegment> segments);

// Leaves each segment's partial norm at the start of the workspace.
void Measure(std::span<const NormSegment> segments, VectorNorm norm, std::span<double> workspace,
             ThreadPool& pool);

}  // namespace paramd::kernels::cpu
