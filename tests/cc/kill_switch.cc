// Preloaded into a daemon, this kills it at a chosen point of a step.
//
// Every change to a daemon's lasting state begins or ends with a write to a logbook, so those
// writes are the points. $KILL_SWITCH names a folder. Once that has a file named after the daemon's
// process id, with the numbers N and D, the daemon gets SIGKILL D nanoseconds after reaching the
// Nth write.
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <string>

namespace {

bool IsLogbook(int fd) {
  std::error_code error;
  const auto path = std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), error);
  return path.native().starts_with("/memfd:paramd-logbook");
}

void DieIn(int nanoseconds) {
  if (nanoseconds == 0) kill(getpid(), SIGKILL);
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGKILL;
  timer_t timer = nullptr;
  const itimerspec when{.it_interval = {}, .it_value = {.tv_sec = 0, .tv_nsec = nanoseconds}};
  if (timer_create(CLOCK_MONOTONIC, &event, &timer) != 0) std::abort();
  timer_settime(timer, 0, &when, nullptr);
}

void PassPoint() {
  static std::atomic<int> passed = 0;
  const std::filesystem::path folder = secure_getenv("KILL_SWITCH");
  std::ifstream order(folder / std::to_string(getpid()));
  int point = 0;
  int delay = 0;
  if (order >> point >> delay && ++passed == point) DieIn(delay);
}

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved.
extern "C" [[gnu::visibility("default")]] ssize_t pwrite(int fd, const void* bytes, size_t count,
                                                         off_t offset) {
  if (IsLogbook(fd)) PassPoint();
  return syscall(SYS_pwrite64, fd, bytes, count, offset);
}
