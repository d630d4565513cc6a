#include "client/fetcher.h"

#include <algorithm>
#include <functional>

#include "core/dtype.h"
#include "core/status.h"

namespace paramd::client {
namespace {

constexpr std::size_t kLookaheadTensors = 64;

}  // namespace

Fetcher::Fetcher(const v1::JobSpec& spec, Session& session, Router& router,
                 const JobOptions& options)
    : spec_(spec),
      session_(session),
      router_(router),
      device_(options.device->id()),
      pace_(router.pace()),
      allocate_(options.allocate ? options.allocate
                                 : std::bind_front(&Device::Allocate, options.device)),
      model_fits_(ModelBytes(spec) <= options.cache_bytes),
      cache_(options.cache_bytes),
      forecast_(spec) {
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
  const bool in_place = safe_from_updates && device_.is_host();
  if (std::optional<Buffer> mapped = in_place ? router_.Mapped(tensor) : std::nullopt) {
    if (trainable) RETURN_IF_ERROR(waiter.Wait(router_.AwaitVersion(view.stamp(), tensor)));
    Count(&Traffic::mapped_reads);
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
  const Due due = forecast_.Observe(tensor);
  // If the whole model fits, a spent copy is kept so that its memory can be refilled. Otherwise
  // spent copies would only fill the cache at the end of backward, when a trainer needs the most
  // memory.
  if (!model_fits_) cache_.DropSpent(tensor);
  std::shared_ptr<Copy> copy = FindCurrent(view, tensor, stream);
  if (copy) {
    Count(&Traffic::cache_hits);
    cache_.Reschedule(tensor, due);
  } else {
    Count(&Traffic::cache_misses);
    Batch alone{stream};
    RETURN_IF_ERROR(Reserve(view, {tensor, due}, /*is_guess=*/false, alone));
    Gather(view, alone);
    copy = alone.copies.front();
  }
  Prefetch(view, PlanPrefetch(view, tensor, stream), stream);
  return copy;
}

std::vector<Fetcher::Wanted> Fetcher::PlanPrefetch(const v1::JobView& view, TensorId tensor,
                                                   const Stream* stream) {
  const std::size_t window = std::min(pace_.lookahead_bytes, cache_.capacity_bytes() / 2);
  std::vector<TensorId> considered;
  std::vector<Wanted> missing;
  std::size_t ahead_bytes = 0;
  std::size_t missing_bytes = 0;
  std::size_t present_first = 0;  // The number of cached tensors before the first missing one.
  for (Due due = forecast_.now(); const TensorId next : forecast_.Upcoming(kLookaheadTensors)) {
    ++due;
    if (next == tensor || std::ranges::count(considered, next) > 0) continue;
    ahead_bytes += bytes_[next];
    if (ahead_bytes > window) break;
    considered.push_back(next);
    if (FindCurrent(view, next, stream)) {
      cache_.Reschedule(next, due);
      if (missing.empty()) ++present_first;
    } else {
      missing.push_back({next, due});
      missing_bytes += bytes_[next];
    }
  }
  // Waits for a full batch to build up, as long as most of the window is already requested.
  if (missing_bytes < pace_.batch_bytes && 2 * present_first > considered.size()) missing.clear();
  return missing;
}

void Fetcher::Prefetch(const v1::JobView& view, const std::vector<Wanted>& wanted, Stream* stream) {
  Batch batch{stream};
  for (const Wanted& next : wanted) {
    if (!Reserve(view, next, /*is_guess=*/true, batch).ok()) break;
    if (batch.bytes >= pace_.batch_bytes) Gather(view, std::exchange(batch, {stream}));
  }
  Gather(view, batch);
}

std::shared_ptr<Copy> Fetcher::FindCurrent(const v1::JobView& view, TensorId tensor,
                                           const Stream* stream) const {
  std::shared_ptr<Copy> copy = cache_.Find(tensor);
  if (!copy || copy->stream != stream) return nullptr;
  if (copy->version >= view.stamp().version()) return copy;
  if (TensorOf(spec_, tensor).trainable() || copy->version < view.revision()) return nullptr;
  // This is a frozen weight from before the last step. It is usable only if its gather succeeded,
  // which a stale trainable tensor in the same batch may have prevented.
  const bool arrived = std::ranges::all_of(
      copy->arrival, [](const auto& part) { return part.Poll() == absl::OkStatus(); });
  return arrived ? copy : nullptr;
}

absl::Status Fetcher::Reserve(const v1::JobView& view, Wanted wanted, bool is_guess, Batch& batch) {
  const auto [tensor, due] = wanted;
  Buffer memory;
  // An outdated copy that nothing else refers to is refilled, which spares faulting pages in.
  if (const std::shared_ptr<Copy> outdated = cache_.Take(tensor);
      outdated.use_count() == 1 && outdated->memory.owner.use_count() == 1 &&
      outdated->stream == batch.stream) {
    memory = outdated->memory;
  } else {
    const bool fits = cache_.MakeRoom(bytes_[tensor], forecast_.now(),
                                      is_guess ? std::optional(due) : std::nullopt);
    if (is_guess && !fits) return ResourceExhausted("the cache is full");
    ASSIGN_OR_RETURN(memory, allocate_(bytes_[tensor]));
  }
  batch.into.push_back({tensor, v1::WEIGHT, TensorOf(spec_, tensor).dtype(), memory});
  batch.copies.push_back(
      std::make_shared<Copy>(std::move(memory), view.stamp().version(), batch.stream));
  batch.bytes += bytes_[tensor];
  cache_.Insert(tensor, batch.copies.back(), due);
  return absl::OkStatus();
}

void Fetcher::Gather(const v1::JobView& view, const Batch& batch) {
  if (batch.into.empty()) return;
  Count(&Traffic::gather_calls);
  Count(&Traffic::gathered_bytes, batch.bytes);
  const Pending arrival = router_.Gather(
      view.stamp(), batch.into, batch.stream != nullptr ? batch.stream->Record() : Event());
  for (const std::shared_ptr<Copy>& copy : batch.copies) copy->arrival = arrival;
}

void Fetcher::EndStep() {
  const MutexLock lock(mutex_);
  forecast_.EndStep();
}

void Fetcher::Count(std::uint64_t Traffic::* counter, std::uint64_t amount) {
  const MutexLock lock(traffic_mutex_);
  traffic_.*counter += amount;
}

Traffic Fetcher::traffic() const {
  const MutexLock lock(traffic_mutex_);
  return traffic_;
}

}  // namespace paramd::client
