// Sizes, and the limits past which a request is refused. docs/daemon.md has the main ones.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace paramd {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;
inline constexpr std::size_t kGiB = 1024 * kMiB;

// A trainer's cache should hold the layer that runs and the next, and a twelfth of a transformer
// does. The rest of the free memory is left to activations.
constexpr std::uint64_t DefaultCacheBytes(std::uint64_t model_bytes, std::uint64_t free_bytes) {
  return std::max<std::uint64_t>(kGiB, std::min(model_bytes / 12, free_bytes / 8));
}

inline constexpr std::size_t kMaxNameBytes = 80;  // For the name of a job or a snapshot.
inline constexpr std::size_t kMaxTensorNameBytes = 1024;
inline constexpr int kMaxTensors = 200'000;
inline constexpr int kMaxDimensions = 16;
inline constexpr std::uint64_t kMaxJobElements = std::uint64_t{1} << 44;
inline constexpr std::size_t kMaxShownPathBytes = 4 * kKiB;
inline constexpr std::size_t kMaxSpecBytes = 32 * kMiB;
inline constexpr std::size_t kMaxBufferBytes = 128 * kMiB;  // For all of a job's model buffers.
inline constexpr std::size_t kMaxTrainerStateBytes = kMiB;
// The ranks get equal shares of this.
inline constexpr std::size_t kMaxAllTrainerStatesBytes = 256 * kMiB;
// This much of a job's spec, buffers and trainer states does not count against --memory-limit, so
// that an ordinary job that was admitted is never refused its first step.
inline constexpr std::size_t kUncountedJobBytes = 128 * kKiB;
inline constexpr std::uint64_t kMaxStateBytes = std::uint64_t{1} << 40;  // For one tensor.
inline constexpr std::uint64_t kMaxSlotItems = std::uint64_t{1} << 48;
inline constexpr std::uint32_t kMaxSlots = 4096;
inline constexpr std::uint32_t kMaxShards = 1024;
inline constexpr std::size_t kMaxJobs = 1024;
// Ends a loop that retries in vain, as when trainers keep voiding one another's attempts.
inline constexpr int kMaxVoidsInARow = 32;
inline constexpr std::size_t kMaxQueuedOperations = 16'384;  // For one job.
inline constexpr int kMaxMessageBytes = 256 * kMiB;

}  // namespace paramd
