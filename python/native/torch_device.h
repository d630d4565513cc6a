#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "client/job.h"
#include "core/gpu.h"
#include "core/mutex.h"

namespace paramd::python {

namespace nb = nanobind;

// A cudaStream_t as torch gives it; nothing on the CPU.
using StreamHandle = std::optional<std::uintptr_t>;

// The device that a model computes on, with torch's allocator and streams for it.
class TorchDevice {
 public:
  // `allocate(bytes)` must return a tensor on the device, on the current stream. The CPU does not
  // use it.
  TorchDevice(const std::string& name, const nb::callable& allocate);

  void Configure(client::JobOptions& options) const;

  // Returns null on the CPU. The same handle gives the same stream, which lives as long as this
  // object.
  Stream* StreamOf(StreamHandle handle);

 private:
  std::shared_ptr<Gpu> gpu_;
  std::shared_ptr<nb::callable> allocate_;

  Mutex mutex_;
  std::map<std::uintptr_t, std::unique_ptr<Stream>> streams_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace paramd::python
