// Standard error, the screen and Ctrl-C.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"

namespace paramd::cli {

// Writes "paramctl: <message>" to standard error, as one line.
void Tell(const std::string& message);

// Returns the text and escape codes that draw `lines` over the whole screen, without flicker.
std::string InPlace(const std::string& lines);

// From now on SIGINT, SIGTERM and SIGHUP only make CheckInterrupt fail, so that work in progress
// can clean up. The same signal again ends the process.
void CatchInterrupts();
absl::Status CheckInterrupt();

// Ends the process by the caught signal, if any, so that a calling script stops too.
void RaiseCaughtSignal();

// Shows a bar on standard error if that is a terminal. The destructor erases it.
class ProgressBar {
 public:
  ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  bool enabled() const { return enabled_; }
  void Show(const std::string& activity, std::uint64_t done_bytes, std::uint64_t total_bytes);

 private:
  bool enabled_;
  std::string shown_activity_;
  int shown_percent_ = -1;
};

}  // namespace paramd::cli
