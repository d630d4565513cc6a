#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/mutex.h"
#include "core/stager.h"
#include "server/shard/budget.h"

namespace paramd::server {

// Arrays as they were between two steps, for a snapshot that is written while training goes on.
//
// The writer reads the arrays from the front. If an update comes first, it copies the unread part
// from the back, until the two meet. So only what the disk has not reached is ever copied.
// Thread-safe, for one writer and one updater.
class Capture {
 public:
  static constexpr std::size_t kBlockBytes = 8 * kMiB;

  // Updates change only the first `changing` arrays. No queued work may touch any array.
  Capture(std::shared_ptr<Device> device, Owner memory, std::vector<View> arrays,
          std::size_t changing, std::shared_ptr<Budget> budget);

  // The changing arrays must be read in order, front to back.
  absl::Status Read(std::size_t array, std::uint64_t offset, std::span<std::byte> into);

  // Returns once the arrays may change. If the budget is spent, it waits for the writer.
  void Preserve();

  // Releases the arrays and the copies. Reads fail from now on, and Preserve returns.
  void End(const absl::Status& reason);

 private:
  struct Block {
    View live;
    std::optional<Buffer> copy;
  };

  // Sets `live` to the last block that is neither written nor copied, and returns memory for its
  // copy. Returns nothing if no such block is left. The memory comes from the front of `slab`,
  // which is replaced if it is too small.
  std::optional<Buffer> AwaitRoom(View& live, Buffer& slab);

  const std::shared_ptr<Device> device_;
  const std::vector<View> arrays_;
  const std::shared_ptr<Budget> budget_;
  std::vector<std::size_t> first_block_;  // The index of each changing array's first block.

  Mutex mutex_;
  CondVar advanced_;
  Owner memory_ ABSL_GUARDED_BY(mutex_);
  Stager stager_ ABSL_GUARDED_BY(mutex_);
  absl::Status ended_ ABSL_GUARDED_BY(mutex_);
  std::vector<Block> blocks_ ABSL_GUARDED_BY(mutex_);
  std::size_t written_until_ ABSL_GUARDED_BY(mutex_) = 0;
  std::size_t copied_from_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace paramd::server
