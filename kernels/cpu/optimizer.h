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
void Update(std::span<const UpdateSegment> segments, Journal journal, ThreadPool& pool);
void UndoTornTiles(std::span<const UpdateSegment> segments, Journal journal);

// How many lanes an update of that many elements can use.
std::size_t JournalLanes(std::size_t elements, const ThreadPool& pool);

// How many doubles of workspace SumSquares needs.
std::size_t SumSquaresWorkspace(std::span<const NormSegment> segments);

// The sum is finite if and only if every value is.
double SumSquares(std::span<const NormSegment> segments, std::span<double> workspace,
                  ThreadPool& pool);

}  // namespace paramd::kernels::cpu
