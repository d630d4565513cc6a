#pragma once

#include <memory>

#include "core/cuda/context.h"
#include "core/device.h"

namespace paramd::cuda {

// The new stream does not synchronize with the default one, on which a trainer may be computing.
std::unique_ptr<Stream> NewStream(std::shared_ptr<Context> context);

std::unique_ptr<Stream> BorrowStream(std::shared_ptr<Context> context, cudaStream_t native);

}  // namespace paramd::cuda
