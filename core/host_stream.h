#pragma once

#include <memory>

#include "core/device.h"
#include "kernels/cpu/thread_pool.h"

namespace paramd {

std::unique_ptr<Stream> NewHostStream(std::shared_ptr<kernels::cpu::ThreadPool> pool);

}  // namespace paramd
