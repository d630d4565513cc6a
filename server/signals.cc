#include "server/signals.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstring>
#include <optional>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/log.h"

namespace paramd::server {
namespace {

using SignalClock = std::chrono::steady_clock;

// One Ctrl-C may arrive twice: from the terminal, and from a parent that passes it on.
constexpr std::chrono::seconds kEchoTime(1);
constexpr std::chrono::seconds kReminderPause(60);
constexpr int kUnfinished = -1;

std::atomic<bool> stop_requested = false;
std::atomic<bool> stdin_ended = false;
std::atomic<int> final_status = kUnfinished;

sigset_t HeldSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGTERM, SIGINT, SIGQUIT, SIGXCPU, SIGPWR}) sigaddset(&signals, signal);
  return signals;
}

// Returns true for the first request.
bool RequestStop() {
  const bool is_first = !stop_requested.exchange(true);
  stop_requested.notify_all();
  return is_first;
}

void StopFor(const std::string& cause) {
  if (RequestStop()) Log({Severity::kInfo, cause + ": saving the jobs, then stopping"});
}

[[noreturn]] void GiveUp(const std::string& cause) {
  const int status = final_status;
  if (status == kUnfinished) LogFatal(cause + ": stopping before the jobs are saved");
  FlushLog();
  _exit(status == kUnfinished ? 1 : status);
}

void WatchStdin() {
  std::array<char, 256> unused{};
  while (read(STDIN_FILENO, unused.data(), unused.size()) > 0) {
  }
  stdin_ended = true;
  StopFor("standard input ended");
}

bool IsDeleted(const std::filesystem::path& path) {
  return access(path.c_str(), F_OK) != 0 && errno == ENOENT;
}

void WatchSignals(const std::vector<std::filesystem::path>& directories) {
  const sigset_t held = HeldSignals();
  const timespec tick = {.tv_sec = 1};
  std::optional<SignalClock::time_point> first_signal;
  for (SignalClock::time_point reminded = SignalClock::now();;) {
    const int signal = sigtimedwait(&held, nullptr, &tick);
    const SignalClock::time_point now = SignalClock::now();
    if (signal > 0) StopFor(absl::StrCat("SIG", sigabbrev_np(signal)));
    if (signal == SIGTERM || signal == SIGINT) {
      if (!first_signal) first_signal = now;
      if (now - *first_signal >= kEchoTime) GiveUp("a second signal");
    }
    if (!stop_requested) reminded = now;
    if (now - reminded >= kReminderPause) {
      reminded = now;
      Log({Severity::kWarning,
           absl::StrCat("still stopping; to give up the unsaved steps, send process ", getpid(),
                        first_signal ? " another SIGTERM" : " two SIGTERMs, a second apart")});
    }
    // The daemon's parent is gone, and whoever deleted the directories does not want the jobs.
    if (stdin_ended && !directories.empty() && std::ranges::all_of(directories, IsDeleted)) {
      GiveUp("its directories were deleted");
    }
  }
}

}  // namespace

void HoldSignals() {
  const sigset_t held = HeldSignals();
  pthread_sigmask(SIG_BLOCK, &held, nullptr);
  // SIGTTOU would suspend a daemon in the background when it logs.
  std::vector ignored = {SIGHUP,    SIGPIPE, SIGXFSZ, SIGUSR1,   SIGUSR2, SIGALRM,
                         SIGVTALRM, SIGPROF, SIGIO,   SIGSTKFLT, SIGTTOU};
  for (int signal = SIGRTMIN; signal <= SIGRTMAX; ++signal) ignored.push_back(signal);
  for (const int signal : ignored) {
    struct sigaction current{};
    sigaction(signal, nullptr, &current);
    // An existing handler, such as a profiler's, is left in place.
    if (current.sa_handler == SIG_DFL) static_cast<void>(std::signal(signal, SIG_IGN));
  }
}

void WatchForStop(bool stdin_stops, const std::vector<std::filesystem::path>& directories) {
  std::thread(WatchSignals, directories).detach();
  if (stdin_stops) std::thread(WatchStdin).detach();
}

void AwaitStop() { stop_requested.wait(false); }

void FinishWith(int status) {
  final_status = status;
  RequestStop();
}

}  // namespace paramd::server
