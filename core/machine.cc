#include "core/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cmath>
#include <fstream>

#include "core/cgroup.h"

namespace paramd {

std::uint64_t UsableMemoryBytes() {
  const auto physical = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  return std::min(physical, ReadCgroupLimits().memory_bytes.value_or(physical));
}

int UsableCores() {
  cpu_set_t mask;
  const auto cores = static_cast<double>(sched_getaffinity(0, sizeof(mask), &mask) == 0
                                             ? CPU_COUNT(&mask)
                                             : sysconf(_SC_NPROCESSORS_ONLN));
  return static_cast<int>(std::ceil(std::min(cores, ReadCgroupLimits().cores.value_or(cores))));
}

std::string BootId() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace paramd
