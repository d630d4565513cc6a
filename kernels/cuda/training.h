// The training kernels on a GPU. They neither allocate nor synchronize, and their results are the
// same in every run on one model of GPU.
#pragma once

#include <cstddef>

#include "kernels/cuda/queue.h"
#include "kernels/training.h"

namespace paramd::kernels::cuda {

// The most elements in a norm's or a loss's row, or in all of a token's heads. More fails with
// cudaErrorInvalidValue. The number of rows has no limit.
inline constexpr std::size_t kMaxWidth = std::size_t{1} << 30;

std::size_t NormWorkspace(std::size_t rows, std::size_t width, Queue queue);

cudaError_t Run(const NormForward& pass, Queue queue);
cudaError_t Run(const NormBackward& pass, Queue queue);
cudaError_t Run(const GluForward& pass, Queue queue);
cudaError_t Run(const GluBackward& pass, Queue queue);
cudaError_t Run(const Rope& pass, Queue queue);
cudaError_t Run(const CrossEntropyForward& pass, Queue queue);
cudaError_t Run(const CrossEntropyBackward& pass, Queue queue);

}  // namespace paramd::kernels::cuda
