#include "core/headroom.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <fstream>
#include <thread>
#include <vector>

#include "core/limits.h"
#include "core/mutex.h"
#include "core/status.h"
#include "core/text.h"
#include "core/unique_fd.h"

namespace paramd {
namespace {

constexpr std::uint64_t kMostReservedDescriptors = 256;
constexpr std::uint64_t kReservedBytes = 256 * kMiB;  // For threads' stacks and files' buffers.
constexpr int kReservedThreads = 12;
constexpr int kThreadsOfStream = 2;
constexpr int kStreamsOfProbe = 16;

std::atomic<void (*)(const std::string&)> report_thread_shortage = nullptr;

std::uint64_t SoftLimit(int resource) {
  rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(resource, &limit);
  return limit.rlim_cur;
}

int LowestFreeDescriptor() { return UniqueFd(eventfd(0, EFD_CLOEXEC)).get(); }

// The kernel gives out the lowest free descriptor, so refusing those above a bound keeps the higher
// ones for other uses. `eighths` of the limit are kept, each of at most `most` descriptors.
absl::Status CheckDescriptor(int descriptor, int eighths,
                             std::uint64_t most = kMostReservedDescriptors) {
  const std::uint64_t limit = SoftLimit(RLIMIT_NOFILE);
  const std::uint64_t bound = limit - eighths * std::min(limit / 8, most);
  if (descriptor >= 0 && std::cmp_less(descriptor, bound)) return absl::OkStatus();
  return ResourceExhausted("the daemon is near its limit of ", limit, " open files (ulimit -n)");
}

// Returns how many more threads can start, up to `most`. It has to try, because several limits
// apply and other processes share some of them.
int CountStartableThreads(int most) {
  Mutex barrier;
  const auto pass = [](void* held) -> void* {
    const MutexLock lock(*static_cast<Mutex*>(held));
    return nullptr;
  };
  pthread_attr_t small;
  pthread_attr_init(&small);
  pthread_attr_setstacksize(&small, 256 * kKiB);
  std::vector<pthread_t> threads;
  threads.reserve(most);
  {
    const MutexLock lock(barrier);
    for (pthread_t thread{};
         std::ssize(threads) < most && pthread_create(&thread, &small, pass, &barrier) == 0;) {
      threads.push_back(thread);
    }
  }
  for (const pthread_t thread : threads) pthread_join(thread, nullptr);
  pthread_attr_destroy(&small);
  return static_cast<int>(threads.size());
}

// One count of the startable threads serves several streams. Near the limit, counting briefly uses
// up the reserve, so it is then repeated only once a second.
absl::Status CheckRoomForThreads() {
  using Clock = std::chrono::steady_clock;
  static Mutex mutex;
  static Clock::time_point counted;
  static int spare = 0;
  static bool is_near_limit = false;
  const MutexLock lock(mutex);
  if ((spare < kThreadsOfStream && !is_near_limit) ||
      Clock::now() - counted > std::chrono::seconds(1)) {
    constexpr int kWanted = kStreamsOfProbe * kThreadsOfStream;
    spare = CountStartableThreads(kReservedThreads + kWanted) - kReservedThreads;
    is_near_limit = spare < kWanted;
    counted = Clock::now();
  }
  spare -= kThreadsOfStream;
  if (spare >= 0) return absl::OkStatus();
  return ResourceExhausted("the daemon is near its limit of threads (ulimit -u, or pids.max)");
}

}  // namespace

absl::Status CheckRoomForConnection(int descriptor) { return CheckDescriptor(descriptor, 2); }

absl::Status CheckRoomForDescriptor() { return CheckDescriptor(LowestFreeDescriptor(), 3); }

absl::Status CheckRoomForRelay() {
  RETURN_IF_ERROR(CheckDescriptor(LowestFreeDescriptor(), 6, /*most=*/UINT64_MAX));
  return CheckRoomForStream();
}

std::uint64_t MappableBytes() {
  const std::uint64_t all_limit = SoftLimit(RLIMIT_AS);
  const std::uint64_t data_limit = SoftLimit(RLIMIT_DATA);
  if (std::min(all_limit, data_limit) == RLIM_INFINITY) return RLIM_INFINITY;
  std::uint64_t all_pages = 0;
  std::uint64_t data_pages = 0;
  std::uint64_t other = 0;
  std::ifstream("/proc/self/statm") >> all_pages >> other >> other >> other >> other >> data_pages;
  const auto left = [](std::uint64_t limit, std::uint64_t pages) {
    return limit - std::min(limit, pages * sysconf(_SC_PAGESIZE) + kReservedBytes);
  };
  return std::min(left(all_limit, all_pages), left(data_limit, data_pages));
}

absl::Status CheckRoomForBytes(std::uint64_t bytes) {
  const std::uint64_t left = MappableBytes();
  if (bytes < left) return absl::OkStatus();
  return ResourceExhausted("the daemon is near its limit of address space (ulimit -v or -d), with ",
                           FormatBytes(left), " left beside its reserve");
}

absl::Status CheckRoomForStream() {
  RETURN_IF_ERROR(CheckRoomForDescriptor());
  RETURN_IF_ERROR(CheckRoomForBytes(0));
  return CheckRoomForThreads();
}

void WaitOutThreadShortages(void (*report)(const std::string& why)) {
  report_thread_shortage = report;
}

bool AwaitThreads(const std::system_error& error, int tries) {
  const auto report = report_thread_shortage.load();
  if (report == nullptr) return false;
  if (tries % 600 == 1) {
    report(absl::StrCat("waiting until a thread can start: ", error.what(),
                        "; see ulimit -u and -v, and pids.max"));
  }
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  return true;
}

}  // namespace paramd
