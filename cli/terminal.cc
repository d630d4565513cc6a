#include "cli/terminal.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "core/text.h"

namespace paramd::cli {
namespace {

constexpr const char* kEraseLine = "\r\x1b[K";

std::atomic<int> caught_signal = 0;

void RecordSignal(int number) { caught_signal = number; }

}  // namespace

void Tell(const std::string& message) { std::cerr << "paramctl: " + Printable(message) + "\n"; }

std::string InPlace(const std::string& lines) {
  return "\x1b[H" + absl::StrReplaceAll(lines, {{"\n", "\x1b[K\n"}}) + "\x1b[J";
}

void CatchInterrupts() {
  struct sigaction action = {};
  action.sa_handler = RecordSignal;
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
  struct sigaction hangup = {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaction(SIGHUP, &action, nullptr);  // Respects nohup.
  // Exceeding the file size limit then gives an error, as a full disk does.
  static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
}

absl::Status CheckInterrupt() {
  return caught_signal == 0 ? absl::OkStatus() : absl::CancelledError("interrupted");
}

void RaiseCaughtSignal() {
  if (caught_signal != 0) static_cast<void>(std::raise(caught_signal));
}

ProgressBar::ProgressBar() : enabled_(isatty(STDERR_FILENO) != 0) {}

ProgressBar::~ProgressBar() {
  if (shown_percent_ >= 0) std::cerr << kEraseLine;
}

void ProgressBar::Show(const std::string& activity, std::uint64_t done_bytes,
                       std::uint64_t total_bytes) {
  constexpr int kWidth = 30;
  const int percent = total_bytes == 0 ? 100 : static_cast<int>(done_bytes * 100 / total_bytes);
  if (!enabled_ || (percent == shown_percent_ && activity == shown_activity_)) return;
  shown_activity_ = activity;
  shown_percent_ = percent;
  std::cerr << absl::StrFormat(
      "%s[%-*s] %3d%%  %s %s of %s", kEraseLine, kWidth, std::string(percent * kWidth / 100, '#'),
      percent, Printable(activity), FormatBytes(done_bytes), FormatBytes(total_bytes));
}

}  // namespace paramd::cli
