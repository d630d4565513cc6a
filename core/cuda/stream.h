#pragma once

#include <memory>

#include "core/cuda/context.h"
#include "core/device.h"

namespace paramd::cuda {

// It does not synchronize with the default stream, on which a trainer may be computing.
std::unique_ptr<Stream> NewStream(std::shared_ptr<Context> context);

std::unique_ptr<Stream> BorrowStream(std::shared_ptr<Context> context, cudaStream_t native);

}  // namespace paramd::cuda
