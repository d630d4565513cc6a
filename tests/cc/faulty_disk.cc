// Preloaded into daemons, this makes their disk slow, stuck or full.
//
// $FAULTY_DISK names a folder of switches. While a file of that name is in it, for tensor files:
//   stall-writes, stall-reads   the call waits, after creating the file "stalled"
//   slow                        every call takes 20 ms longer
//   full                        writes fail with ENOSPC
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>

namespace {

std::filesystem::path Switch(const char* name) {
  return std::filesystem::path(secure_getenv("FAULTY_DISK")) / name;
}

bool IsOn(const char* name) { return access(Switch(name).c_str(), F_OK) == 0; }

bool IsTensorFile(int fd) {
  std::error_code error;
  const auto path = std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), error);
  return path.extension() == ".safetensors";
}

void Delay(const char* stall) {
  constexpr std::chrono::milliseconds kPause(20);
  if (IsOn("slow")) std::this_thread::sleep_for(kPause);
  if (IsOn(stall)) std::ofstream(Switch("stalled")).close();
  while (IsOn(stall)) std::this_thread::sleep_for(kPause);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's are reserved.
extern "C" [[gnu::visibility("default")]] ssize_t pwrite(int fd, const void* bytes, size_t count,
                                                         off_t offset) {
  if (IsTensorFile(fd)) {
    Delay("stall-writes");
    if (IsOn("full")) {
      errno = ENOSPC;
      return -1;
    }
  }
  return syscall(SYS_pwrite64, fd, bytes, count, offset);
}

extern "C" [[gnu::visibility("default")]] ssize_t pread(int fd, void* bytes, size_t count,
                                                        off_t offset) {
  if (IsTensorFile(fd)) Delay("stall-reads");
  return syscall(SYS_pread64, fd, bytes, count, offset);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
