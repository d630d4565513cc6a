#include "server/shard/mirror.h"

#include <algorithm>

#include "core/limits.h"
#include "core/status.h"

namespace paramd::server {
namespace {

// A piece that a trainer waits for goes behind at most this many batches of about this size.
constexpr std::size_t kBatchesInFlight = 3;
constexpr std::size_t kBatchBytes = 2 * kMiB;

}  // namespace

Mirror::Mirror(const Layout& layout, Buffer memory, transport::Link& shard)
    : layout_(layout),
      memory_(std::move(memory)),
      shard_(shard),
      held_(layout.pieces().size()),
      is_asked_for_(layout.pieces().size()) {}

absl::StatusOr<transport::Readable> Mirror::Gather(const v1::FrameHeader& request) {
  if (request.gather().part() != v1::WEIGHT) return InvalidArgument("a relay has only the weights");
  const MutexLock lock(mutex_);
  if (wanted_ < request.stamp().version()) {
    wanted_ = request.stamp().version();
    fetcher_.Post([this, stamp = request.stamp()] { Refresh(stamp); });
  }
  return Read(request);
}

void Mirror::Await(const v1::FrameHeader& request, std::chrono::milliseconds longest) {
  const MutexLock lock(mutex_);
  if (Read(request).status().code() == transport::kEarly) changed_.WaitFor(mutex_, longest);
}

absl::Status Mirror::failure() {
  const MutexLock lock(mutex_);
  return failure_;
}

absl::StatusOr<transport::Readable> Mirror::Read(const v1::FrameHeader& request) {
  const std::uint64_t version = request.stamp().version();
  transport::Readable readable;
  if (whole_ >= version) readable.settled.emplace();
  bool is_early = false;
  for (const v1::Range& range : request.ranges()) {
    ASSIGN_OR_RETURN(const Extent extent, layout_.Locate(range, v1::WEIGHT));
    readable.ranges.push_back({layout_.WeightsIn(memory_.view, extent), memory_.owner});
    const std::optional<Versions>& held = held_[extent.piece];
    if (held && held->first <= version && version <= held->last) continue;
    RETURN_IF_ERROR(failure_);
    if (wanted_ > version || ended_ == version) {
      return Aborted("the weights have changed since version ", version);
    }
    is_early = true;
    if (!is_asked_for_[extent.piece]) asked_for_.push_back(extent.piece);
    is_asked_for_[extent.piece] = true;
  }
  if (is_early) return absl::Status(transport::kEarly, "the weights are on their way");
  return readable;
}

void Mirror::Refresh(const v1::Stamp& stamp) {
  absl::Status status = KeepFrozen(stamp);
  if (status.ok()) status = FetchRest(stamp);
  const MutexLock lock(mutex_);
  ended_ = stamp.version();
  if (status.ok() && wanted_ == ended_) whole_ = ended_;
  if (!absl::IsAborted(status)) failure_.Update(status);
  changed_.NotifyAll();
}

// Frozen pieces are fetched again only if one of them has changed.
absl::Status Mirror::KeepFrozen(const v1::Stamp& stamp) {
  std::vector<std::size_t> frozen;
  v1::Stamp earlier = stamp;
  {
    const MutexLock lock(mutex_);
    for (std::size_t piece = 0; piece < held_.size(); ++piece) {
      const std::optional<Versions>& held = held_[piece];
      if (!held || layout_.TensorAt(piece).trainable()) continue;
      frozen.push_back(piece);
      earlier.set_version(std::min(earlier.version(), held->last));
    }
  }
  // The shard answers in order, so it has reached the new version when it is asked about the old.
  const transport::Completion reached = Confirm(stamp, frozen);
  const absl::Status unchanged = Confirm(earlier, frozen).Wait();
  RETURN_IF_ERROR(reached.Wait());
  if (!unchanged.ok()) return absl::IsAborted(unchanged) ? absl::OkStatus() : unchanged;
  const MutexLock lock(mutex_);
  for (const std::size_t piece : frozen) {
    if (std::optional<Versions>& held = held_[piece]) held->last = stamp.version();
  }
  changed_.NotifyAll();
  return absl::OkStatus();
}

// The trainer that has asked may hold no slot, and an update may then overtake the bytes. So each
// batch is confirmed once it has arrived.
absl::Status Mirror::FetchRest(const v1::Stamp& stamp) {
  std::vector<bool> missing;
  {
    const MutexLock lock(mutex_);
    for (const auto& held : held_) missing.push_back(!held || held->last < stamp.version());
  }
  std::size_t cursor = 0;
  std::deque<Request> requests;
  const auto fetch_next = [&] {
    std::vector<std::size_t> pieces = NextBatch(stamp.version(), missing, cursor);
    if (!pieces.empty()) requests.push_back({pieces, Fetch(stamp, pieces)});
  };
  for (std::size_t i = 0; i < kBatchesInFlight; ++i) fetch_next();
  absl::Status status;
  for (; !requests.empty(); requests.pop_front()) {
    const Request& oldest = requests.front();
    status.Update(oldest.answer.Wait());
    if (!status.ok()) continue;
    if (!oldest.is_confirm) {
      requests.push_back({oldest.pieces, Confirm(stamp, oldest.pieces), /*is_confirm=*/true});
      fetch_next();
      continue;
    }
    const MutexLock lock(mutex_);
    for (const std::size_t piece : oldest.pieces) held_[piece] = {stamp.version(), stamp.version()};
    changed_.NotifyAll();
  }
  return status;
}

std::vector<std::size_t> Mirror::NextBatch(std::uint64_t version, std::vector<bool>& missing,
                                           std::size_t& cursor) {
  std::vector<std::size_t> batch;
  const MutexLock lock(mutex_);
  for (std::size_t bytes = 0; bytes < kBatchBytes && wanted_ == version;) {
    if (asked_for_.empty() && cursor == missing.size()) break;
    const std::size_t piece = asked_for_.empty() ? cursor++ : asked_for_.front();
    if (!asked_for_.empty()) asked_for_.pop_front();
    is_asked_for_[piece] = false;
    if (!missing[piece]) continue;
    missing[piece] = false;
    held_[piece].reset();
    batch.push_back(piece);
    bytes += layout_.WeightsIn(memory_.view, layout_.Whole(piece)).size();
  }
  return batch;
}

transport::Completion Mirror::Fetch(const v1::Stamp& stamp,
                                    const std::vector<std::size_t>& pieces) {
  std::vector<transport::Transfer> into;
  into.reserve(pieces.size());
  for (const std::size_t piece : pieces) {
    into.push_back({&layout_.pieces()[piece],
                    layout_.TensorAt(piece).dtype(),
                    {layout_.WeightsIn(memory_.view, layout_.Whole(piece)), memory_.owner}});
  }
  return shard_.Gather(stamp, v1::WEIGHT, std::move(into), Event());
}

transport::Completion Mirror::Confirm(const v1::Stamp& stamp,
                                      const std::vector<std::size_t>& pieces) {
  std::vector<const Piece*> asked;
  asked.reserve(pieces.size());
  for (const std::size_t piece : pieces) asked.push_back(&layout_.pieces()[piece]);
  return shard_.Confirm(stamp, asked);
}

}  // namespace paramd::server
