#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "absl/status/status.h"

namespace paramd::client {

// How a blocking call waits. Both callbacks run on the waiting thread, with no lock held.
struct Patience {
  // How long to try to reach the coordinator.
  std::chrono::milliseconds connect_timeout = std::chrono::seconds(10);
  // The same for a cluster that was reached before, and may be restarting.
  std::chrono::milliseconds reconnect_timeout = std::chrono::seconds(60);
  // How long one wait may last after that, for other trainers for instance.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  // Polled about 20 times a second. An error ends the wait, and is returned.
  std::function<absl::Status()> interrupt;
  // Told what a user should know, such as whom a long wait is for.
  std::function<void(const std::string&)> notice;
};

}  // namespace paramd::client
