// What signals, and the end of standard input, do to the daemon's process.
//
// SIGQUIT, SIGXCPU, SIGPWR and the end of standard input ask for a stop as SIGTERM does, but never
// count as the first or the second signal. Nor does a signal within a second of the first.
#pragma once

#include <filesystem>
#include <vector>

namespace paramd::server {

// Ignores each signal whose default action would end the process, or blocks it for WatchForStop.
// Signals that report a crash are left alone. Call it before any thread starts.
void HoldSignals();

// Starts the thread that waits for requests to stop. It ends the process with status 1 on a second
// SIGTERM or SIGINT. It does the same if standard input has ended, `directories` is not empty, and
// all of them have been deleted.
void WatchForStop(bool stdin_stops, const std::vector<std::filesystem::path>& directories);

// Returns once a stop has been asked for, or after FinishWith.
void AwaitStop();

// Notes that the daemon has nothing left to save. A second signal now exits with `status`.
void FinishWith(int status);

}  // namespace paramd::server
