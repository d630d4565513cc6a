#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "core/mutex.h"
#include "core/worker.h"
#include "server/shard/layout.h"
#include "transport/backend.h"
#include "transport/link.h"

namespace paramd::server {

// A relay's copy of a shard's weights, at the same offsets as in the shard. The first request for a
// version has all of it fetched, starting with the pieces that are asked for. Thread-safe.
//
// Bytes change only once the shard's own have, so whoever may read those in place may read these.
class Mirror {
 public:
  // `layout` and `shard` must outlive this, and `shard` must be cancelled before this is destroyed.
  Mirror(const Layout& layout, Buffer memory, transport::Link& shard);

  // As in JobBackend. A request is early until its pieces have arrived.
  absl::StatusOr<transport::Readable> Gather(const v1::FrameHeader& request);
  void Await(const v1::FrameHeader& request, std::chrono::milliseconds longest);

  // Not OK once the shard has been lost.
  absl::Status failure();

 private:
  // The versions, from first to last, whose values a piece is known to have.
  struct Versions {
    std::uint64_t first = 0;
    std::uint64_t last = 0;
  };

  // Pieces that have been asked of the shard.
  struct Request {
    std::vector<std::size_t> pieces;
    transport::Completion answer;
    bool is_confirm = false;
  };

  absl::StatusOr<transport::Readable> Read(const v1::FrameHeader& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Only the fetcher's thread runs these.
  void Refresh(const v1::Stamp& stamp);
  absl::Status KeepFrozen(const v1::Stamp& stamp);
  absl::Status FetchRest(const v1::Stamp& stamp);
  // Takes the next pieces from those that are `missing`, and forgets what the mirror has of them.
  std::vector<std::size_t> NextBatch(std::uint64_t version, std::vector<bool>& missing,
                                     std::size_t& cursor);
  transport::Completion Fetch(const v1::Stamp& stamp, const std::vector<std::size_t>& pieces);
  transport::Completion Confirm(const v1::Stamp& stamp, const std::vector<std::size_t>& pieces);

  const Layout& layout_;
  const Buffer memory_;
  transport::Link& shard_;

  Mutex mutex_;
  CondVar changed_;
  std::vector<std::optional<Versions>> held_ ABSL_GUARDED_BY(mutex_);  // By piece.
  std::deque<std::size_t> asked_for_ ABSL_GUARDED_BY(mutex_);
  std::vector<bool> is_asked_for_ ABSL_GUARDED_BY(mutex_);
  // The latest version that was requested, and the latest whose fetching has ended.
  std::optional<std::uint64_t> wanted_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::uint64_t> ended_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::uint64_t> whole_ ABSL_GUARDED_BY(mutex_);  // Every piece has reached this one.
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  Worker fetcher_;  // It comes last, since its thread uses the other members.
};

}  // namespace paramd::server
