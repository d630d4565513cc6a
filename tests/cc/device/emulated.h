#pragma once

#include <filesystem>

#include "tests/cc/device.h"

namespace paramd::test {

inline bool OnEmulatedGpu() {
  return OnGpu() &&
         std::filesystem::read_symlink("/proc/self/exe").parent_path().filename() == "emulated";
}

}  // namespace paramd::test
