#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "absl/status/status.h"

namespace paramd::client {

// The timeouts and callbacks of blocking calls. Both callbacks run on the waiting thread, with no
// lock held.
struct Patience {
  // How long to try to reach the coordinator.
  std::chrono::milliseconds connect_timeout = std::chrono::seconds(10);
  // How long to try to reach a cluster that was reached before, and may be restarting.
  std::chrono::milliseconds reconnect_timeout = std::chrono::seconds(60);
  // How long any other wait may last, such as one for other trainers.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  // It is polled about 20 times a second. An error ends the wait, and is returned.
  std::function<absl::Status()> interrupt;
  // It receives messages for the user, such as whom a long wait is for.
  std::function<void(const std::string&)> notice;
};

}  // namespace paramd::client
