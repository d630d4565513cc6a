// The limits that a container, or systemd, sets through cgroups of version 1 or 2.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace paramd {

struct CgroupLimits {
  std::optional<std::uint64_t> memory_bytes;
  std::optional<double> cores;
};

// Returns the tightest limits of this process's groups and their ancestors. `root` is the folder
// that holds proc/ and sys/.
CgroupLimits ReadCgroupLimits(const std::filesystem::path& root = "/");

}  // namespace paramd
