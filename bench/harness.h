// What the C++ benchmarks share.
#pragma once

#include <chrono>
#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>

#include "core/gpu.h"
#include "core/host_device.h"
#include "core/status.h"

namespace paramd::bench {

inline absl::StatusOr<std::shared_ptr<Device>> OpenDevice(const std::string& name,
                                                          int threads = 1) {
  ASSIGN_OR_RETURN(const DeviceId id, DeviceId::Parse(name));
  if (id.is_host()) return NewHostDevice(threads);
  return OpenGpu(id.index);
}

inline absl::StatusOr<double> SecondsOf(absl::FunctionRef<absl::Status()> work) {
  const auto start = std::chrono::steady_clock::now();
  RETURN_IF_ERROR(work());
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Returns the exit status.
inline int Print(const absl::StatusOr<nlohmann::json>& report) {
  if (report.ok()) {
    std::cout << *report << '\n';
  } else {
    std::cerr << report.status().message() << '\n';
  }
  return report.ok() ? 0 : 1;
}

}  // namespace paramd::bench
