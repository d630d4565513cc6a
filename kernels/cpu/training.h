// The training kernels on the CPU: threaded, and dispatched at run time to the best SIMD target.
// They allocate nothing, and their results do not depend on the number of threads.
#pragma once

#include <cstddef>

#include "kernels/cpu/threads.h"
#include "kernels/training.h"

namespace paramd::kernels::cpu {

std::size_t NormWorkspace(std::size_t rows, std::size_t width);

void Run(const NormForward& pass, Threads& threads);
void Run(const NormBackward& pass, Threads& threads);
void Run(const GluForward& pass, Threads& threads);
void Run(const GluBackward& pass, Threads& threads);
void Run(const Rope& pass, Threads& threads);
void Run(const CrossEntropyForward& pass, Threads& threads);
void Run(const CrossEntropyBackward& pass, Threads& threads);

}  // namespace paramd::kernels::cpu
