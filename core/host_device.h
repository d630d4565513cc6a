#pragma once

#include <memory>

#include "core/device.h"

namespace paramd {

// The CPU, with kernels on `threads` threads.
//
// Its streams have no thread of their own: queued work runs on whichever thread first waits for
// it. That is as late as the contract allows, and it spares every chunk two context switches.
std::shared_ptr<Device> NewHostDevice(int threads = 1);

}  // namespace paramd
