// What a daemon keeps free below its limits on descriptors, threads and address space. New
// trainers and jobs are refused first and new connections next, so that one-shot calls and
// snapshots still find what they need. Each check fails with RESOURCE_EXHAUSTED, and names the
// limit. Thread-safe.
#pragma once

#include <cstdint>
#include <string>
#include <system_error>

#include "absl/status/status.h"

namespace paramd {

// Whether the connection that was just accepted as `descriptor` may stay.
absl::Status CheckRoomForConnection(int descriptor);

// Whether a trainer's stream may begin, with its threads and descriptors.
absl::Status CheckRoomForStream();

// Whether a relay's stream may begin. Trainers can do without those, so they get far less room.
absl::Status CheckRoomForRelay();

// Whether a job may take that much address space, or one more descriptor.
absl::Status CheckRoomForBytes(std::uint64_t bytes);
absl::Status CheckRoomForDescriptor();

// Returns how much jobs may still map under `ulimit -v` and `ulimit -d`, or a huge number if
// neither is set.
std::uint64_t MappableBytes();

// From now on WhenThreadStarts waits instead of throwing, and tells `report` why.
void WaitOutThreadShortages(void (*report)(const std::string& why));

// Pauses after `tries` failures to start a thread. Returns false at once unless
// WaitOutThreadShortages was called.
bool AwaitThreads(const std::system_error& error, int tries);

// Calls `start`, which starts a thread, and returns its result. If no thread can start, it calls
// `start` again or throws; see WaitOutThreadShortages.
auto WhenThreadStarts(const auto& start) {
  for (int tries = 1;; ++tries) {
    try {
      return start();
    } catch (const std::system_error& error) {
      if (!AwaitThreads(error, tries)) throw;
    }
  }
}

}  // namespace paramd
