// The keeper itself: `paramd --keeper`. It holds descriptors for the daemon of one data directory,
// and hands them to that daemon's successor. It never maps the memory.
#pragma once

#include <chrono>
#include <filesystem>

#include "absl/status/status.h"

namespace paramd::server {

// The memory is given up once no daemon has come for `patience`, or at once if the socket is
// removed while none is there.
//
// A keeper that a daemon has started finds its listening socket on standard input, and returns when
// it has neither a daemon nor memory. Any other takes the place of the running keeper, and stays.
// Both return on SIGTERM or SIGINT, and a daemon that is still there then starts another.
absl::Status RunKeeper(const std::filesystem::path& data_dir,
                       std::chrono::duration<double> patience);

}  // namespace paramd::server
