// GPU memory that lives for as long as any process maps it or holds its descriptor. Its size is
// rounded up to the GPU's granularity, usually 2 MiB.
#pragma once

#include <cstddef>

#include "core/cuda/context.h"
#include "core/mapping.h"

namespace paramd::cuda {

// The memory is uninitialised. This fails where the driver or the GPU cannot export memory.
absl::StatusOr<SharedMemory> CreateLastingMemory(const Context& context, std::size_t bytes);

// The driver does not tell the size, so only one that rounds to a different size is refused.
absl::StatusOr<SharedMemory> AdoptLastingMemory(const Context& context, UniqueFd fd,
                                                std::size_t bytes);

// This is Gpu::Import.
absl::StatusOr<Buffer> ImportLastingMemory(const Context& context, int fd, std::size_t bytes,
                                           Access access);

}  // namespace paramd::cuda
