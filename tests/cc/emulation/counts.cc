#include "tests/cc/emulation/counts.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <map>
#include <mutex>

#include "tests/cc/emulation/gpus.h"

namespace paramd::emulation {
namespace {

using AllCounts = std::array<Counts, kGpuCount>;

AllCounts& MapCounts(const std::string& program) {
  static auto& mutex = *new std::mutex;
  static auto& mapped = *new std::map<std::string, AllCounts*>;
  const std::lock_guard lock(mutex);
  AllCounts*& counts = mapped[program];
  if (counts != nullptr) return *counts;
  const char* const folder = std::getenv("EMULATED_GPU_COUNTS");
  if (folder == nullptr) return *(counts = new AllCounts{});
  const int fd = open((folder + ("/" + program)).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (ftruncate(fd, sizeof(AllCounts)) != 0) Die("the file of counts cannot be made");
  counts = static_cast<AllCounts*>(
      mmap(nullptr, sizeof(AllCounts), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
  close(fd);
  return *counts;
}

}  // namespace

Counts& CountsOf(const std::string& program, int gpu) { return MapCounts(program).at(gpu); }

Counts& OwnCounts(int gpu) {
  static AllCounts& counts = MapCounts(program_invocation_short_name);
  return counts.at(gpu);
}

}  // namespace paramd::emulation
