#include "client/fetcher.h"

#include <algorithm>

#include "core/dtype.h"
#include "core/status.h"

namespace paramd::client {
namespace {

constexpr std::size_t kLookaheadTensors = 64;
constexpr std::size_t kLookaheadBytes = 16 * kMiB;
// Small tensors are gathered together until they come to this much.
constexpr std::size_t kBatchBytes = 2 * kMiB;

}  // namespace

Fetcher::Fetcher(const v1::JobSpec& spec, Session& session, Router& router,
                 std::shared_ptr<Device> device, std::size_t cache_bytes)
    : spec_(spec),
      session_(session),
      router_(router),
      device_(std::move(device)),
      cache_(cache_bytes),
      forecast_(spec.tensors().size()) {
  for (const v1::TensorSpec& tensor : spec.tensors()) {
    bytes_.push_back(ElementCount(tensor) * SizeOf(tensor.dtype()));
  }
}

absl::StatusOr<Buffer> Fetcher::Fetch(TensorId tensor, bool holds_step, Stream* stream) {
  for (std::uint64_t outdated = 0;;) {
    ASSIGN_OR_RETURN(const JobView view, session_.AwaitUsable(outdated));
    absl::StatusOr<Buffer> weight = FetchAt(*view, tensor, holds_step, stream);
    // A write starts only when every trainer has been told, so one that we have not heard of
    // cannot have touched these bytes.
    if (!absl::IsAborted(weight.status()) && session_.view()->revision() == view->revision()) {
      return weight;
    }
    outdated = view->serial();
  }
}

absl::StatusOr<Buffer> Fetcher::FetchAt(const v1::JobView& view, TensorId tensor, bool holds_step,
                                        Stream* stream) {
  const bool trainable = TensorOf(spec_, tensor).trainable();
  const bool safe_from_updates = holds_step || !trainable;
  const Waiter& waiter = session_.waiter();
  std::optional<Buffer> mapped = safe_from_updates ? router_.Mapped(tensor) : std::nullopt;
  if (mapped && mapped->view.device() == device_->id()) {
    if (trainable) RETURN_IF_ERROR(waiter.Wait(router_.AwaitVersion(view.stamp(), tensor)));
    const MutexLock lock(mutex_);
    ++traffic_.mapped_reads;
    return *std::move(mapped);
  }

  ASSIGN_OR_RETURN(const std::shared_ptr<Copy> copy, Request(view, tensor, stream));
  absl::Status status = waiter.Wait(copy->arrival);
  if (status.ok() && !safe_from_updates && !copy->whole) {
    status = waiter.Wait(router_.Confirm(view.stamp(), tensor));
  }
  if (!status.ok()) {
    const MutexLock lock(mutex_);
    cache_.Take(tensor);
    return status;
  }
  copy->whole = true;
  return copy->memory;
}

absl::StatusOr<std::shared_ptr<Copy>> Fetcher::Request(const v1::JobView& view, TensorId tensor,
                                                       Stream* stream) {
  const MutexLock lock(mutex_);
  forecast_.Observe(tensor);
  // First, since it marks as used what the allocation below should not evict.
  const std::vector<TensorId> prefetch = PlanPrefetch(view, tensor);
  std::shared_ptr<Copy> copy = FindCurrent(view, tensor);
  ++(copy ? traffic_.cache_hits : traffic_.cache_misses);
  if (!copy) {
    ASSIGN_OR_RETURN(copy, Gather(view, {&tensor, 1}, stream));
  }
  for (std::span<const TensorId> rest = prefetch; !rest.empty();) {
    std::size_t count = 0;
    for (std::size_t bytes = 0; count < rest.size() && bytes < kBatchBytes; ++count) {
      bytes += bytes_[rest[count]];
    }
    RETURN_IF_ERROR(Gather(view, rest.first(count), stream).status());
    rest = rest.subspan(count);
  }
  return copy;
}

std::vector<TensorId> Fetcher::PlanPrefetch(const v1::JobView& view, TensorId tensor) {
  const std::size_t capacity = cache_.capacity_bytes();
  const std::size_t window =
      std::min({kLookaheadBytes, capacity / 2, capacity - std::min(capacity, bytes_[tensor])});
  std::vector<TensorId> missing;
  std::size_t ahead_bytes = 0;
  std::size_t missing_bytes = 0;
  std::size_t present_first = 0;  // How many come before the first missing one.
  std::size_t considered = 0;
  for (const TensorId next : forecast_.Upcoming(kLookaheadTensors)) {
    if (next == tensor || std::ranges::count(missing, next) > 0) continue;
    ahead_bytes += bytes_[next];
    if (ahead_bytes > window) break;
    ++considered;
    if (!FindCurrent(view, next)) {
      missing.push_back(next);
      missing_bytes += bytes_[next];
    } else if (missing.empty()) {
      ++present_first;
    }
  }
  // Let a batch build up, unless that would leave too little requested.
  if (missing_bytes < kBatchBytes && 2 * present_first > considered) missing.clear();
  return missing;
}

std::shared_ptr<Copy> Fetcher::FindCurrent(const v1::JobView& view, TensorId tensor) {
  const std::uint64_t version = view.stamp().version();
  std::shared_ptr<Copy> copy =
      cache_.Find(tensor, TensorOf(spec_, tensor).trainable() ? version : view.revision());
  if (!copy || copy->version >= version) return copy;
  // A frozen weight from before the last step. Its batch may have been refused for another's sake.
  const bool arrived = std::ranges::all_of(
      copy->arrival, [](const auto& part) { return part.Poll() == absl::OkStatus(); });
  return arrived ? copy : nullptr;
}

absl::StatusOr<std::shared_ptr<Copy>> Fetcher::Gather(const v1::JobView& view,
                                                      std::span<const TensorId> tensors,
                                                      Stream* stream) {
  std::vector<TensorData> into;
  std::vector<std::shared_ptr<Copy>> copies;
  for (const TensorId tensor : tensors) {
    absl::StatusOr<Buffer> memory = MemoryFor(tensor);
    if (!memory.ok()) {
      for (const TensorData& unfilled : into) cache_.Take(unfilled.tensor);
      return memory.status();
    }
    into.push_back({tensor, v1::WEIGHT, TensorOf(spec_, tensor).dtype(), *memory});
    copies.push_back(std::make_shared<Copy>(*std::move(memory), view.stamp().version()));
    cache_.Insert(tensor, copies.back());
    traffic_.gathered_bytes += bytes_[tensor];
  }
  ++traffic_.gather_calls;
  const Pending arrival =
      router_.Gather(view.stamp(), into, stream != nullptr ? stream->Record() : Event());
  for (const std::shared_ptr<Copy>& copy : copies) copy->arrival = arrival;
  return copies.back();
}

absl::StatusOr<Buffer> Fetcher::MemoryFor(TensorId tensor) {
  // An outdated copy that nothing else refers to is refilled, which spares faulting pages in.
  const std::shared_ptr<Copy> outdated = cache_.Take(tensor);
  if (outdated.use_count() == 1 && outdated->memory.owner.use_count() == 1) return outdated->memory;
  cache_.MakeRoom(bytes_[tensor]);
  return device_->Allocate(bytes_[tensor]);
}

void Fetcher::EndStep() {
  const MutexLock lock(mutex_);
  forecast_.EndStep();
}

Traffic Fetcher::traffic() const {
  const MutexLock lock(mutex_);
  return traffic_;
}

}  // namespace paramd::client
