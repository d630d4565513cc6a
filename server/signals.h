// What signals, and the end of standard input, do to the daemon's process.
#pragma once

#include <filesystem>
#include <vector>

namespace paramd::server {

// Has every signal whose default action would end the process ignored, or held for
// WatchForStop. Those that report a crash are left alone. Call it before any thread starts.
void HoldSignals();

// Starts the thread that hears requests to stop. It ends the process with status 1 on a second
// SIGTERM or SIGINT, and when standard input has ended and all of `directories` are gone, if it has
// any.
void WatchForStop(bool stdin_stops, const std::vector<std::filesystem::path>& directories);

// Returns once a stop has been asked for, or after FinishWith.
void AwaitStop();

// The daemon has nothing left to save, so a second signal ends the process with this status.
void FinishWith(int status);

}  // namespace paramd::server
