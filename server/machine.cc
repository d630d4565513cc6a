#include "server/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/numbers.h"
#include "core/file.h"
#include "core/limits.h"

namespace paramd::server {

std::uint64_t UsableMemoryBytes() {
  auto bytes = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    std::uint64_t limit = 0;
    if (absl::SimpleAtoi(ReadFile(path, 64 * kKiB).value_or(""), &limit)) {
      bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

int UsableCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
  return static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
}

}  // namespace paramd::server
