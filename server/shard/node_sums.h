#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/mutex.h"
#include "server/shard/backlog.h"
#include "server/shard/layout.h"
#include "server/shard/ledger.h"
#include "transport/link.h"

namespace paramd::server {

// A relay's sums of its node's gradients for one shard, added in float32 as the shard would.
//
// Each chunk is expected to get as many gradients as in the last step. Its sum leaves with the last
// of them, while backward still runs, and anything else with the next Flush. So a wrong guess only
// costs time. A sum names the slots in it, and the shard's ledger counts it for them. Thread-safe.
class NodeSums {
 public:
  // `layout` and `shard` must outlive this. `sender` is this daemon's index.
  NodeSums(const Layout& layout, Buffer memory, Device& device, transport::Link& shard,
           std::uint32_t sender);

  // As in JobBackend. A request is early while a sum of one of its chunks is being sent.
  absl::StatusOr<Event> Scatter(const v1::FrameHeader& request, const Buffer& payload);
  void Await(const v1::FrameHeader& request, std::chrono::milliseconds longest);

  // Sends what is left of the stamp's attempt. Returns all that has been sent since the last Flush.
  std::vector<transport::Completion> Flush(const v1::Stamp& stamp);

 private:
  struct Chunk {
    Extent extent;
    Piece piece;  // Just these elements.
    std::uint64_t expected = 0;
    std::uint64_t seen = 0;
    transport::GradientsBySlot unsent;
    v1::DType dtype = v1::F32;
    transport::Completion sent{0};
  };

  Chunk& ChunkAt(const Extent& extent) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  View SumOf(const Chunk& chunk) const;
  // Drops the sums if the stamp's attempt is a later one.
  void Follow(const v1::Stamp& stamp) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Send(const std::vector<Chunk*>& chunks) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Layout& layout_;
  const Buffer memory_;
  // It is declared after `memory_`, so that its work ends before that is freed.
  const std::unique_ptr<Stream> stream_;
  transport::Link& shard_;
  const std::uint32_t sender_;
  std::vector<std::size_t> first_chunk_;  // By piece.

  Mutex mutex_;
  v1::Stamp stamp_ ABSL_GUARDED_BY(mutex_);
  std::vector<Chunk> chunks_ ABSL_GUARDED_BY(mutex_);
  Ledger ledger_ ABSL_GUARDED_BY(mutex_);
  Backlog backlog_ ABSL_GUARDED_BY(mutex_){*stream_};
  std::vector<transport::Completion> sent_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace paramd::server
