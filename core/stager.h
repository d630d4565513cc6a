#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/functional/function_ref.h"
#include "core/device.h"
#include "core/limits.h"

namespace paramd {

// Lets host code read and write memory that may be a GPU's, through one pinned buffer. Host memory
// is handed over as it is. No queued work may touch the memory meanwhile.
class Stager {
 public:
  static constexpr std::size_t kBytes = 8 * kMiB;

  // It is called for consecutive ranges of the memory, each with its offset.
  using Visit = absl::FunctionRef<absl::Status(std::uint64_t offset, std::span<std::byte> part)>;

  // Without a device, all memory must be the host's.
  explicit Stager(Device* device = nullptr) : device_(device) {}

  absl::Status Read(View memory, Visit consume);
  absl::Status Write(View memory, Visit produce);

 private:
  // Calls `move` with each range of `memory`, and an equally large range of the pinned buffer.
  absl::Status ForEachPart(
      View memory,
      absl::FunctionRef<absl::Status(std::uint64_t offset, View part, View staged)> move);

  Device* device_;
  Buffer staging_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace paramd
