#include "client/fetcher.h"

#include <algorithm>
#include <functional>

#include "core/dtype.h"
#include "core/gpu.h"
#include "core/machine.h"
#include "core/status.h"

namespace paramd::client {
namespace {

constexpr std::size_t kLookaheadTensors = 64;

// No frozen tensor changes after this version. It may still be to come.
std::uint64_t FrozenSince(const v1::JobView& view) {
  return std::max(view.revision(), view.patched());
}

}  // namespace

std::size_t CacheBytes(const v1::JobSpec& spec, const JobOptions& options) {
  if (options.cache_bytes) return *options.cache_bytes;
  const auto* const gpu = dynamic_cast<const Gpu*>(options.device.get());
  return DefaultCacheBytes(ModelBytes(spec),
                           gpu != nullptr ? gpu->free_bytes() : UsableMemoryBytes());
}

Fetcher::Fetcher(const v1::JobSpec& spec, Session& session, Router& router, StepClock& clock,
                 const JobOptions& options, std::size_t cache_bytes)
    : spec_(spec),
      session_(session),
      router_(router),
      clock_(clock),
      device_(options.device->id()),
      pace_(router.pace()),
      allocate_(options.allocate ? options.allocate
                                 : std::bind_front(&Device::Allocate, options.device)),
      model_fits_(ModelBytes(spec) <= cache_bytes),
      cache_(cache_bytes),
      forecast_(spec) {
  for (const v1::TensorSpec& tensor : spec.tensors()) {
    bytes_.push_back(ElementCount(tensor) * SizeOf(tensor.dtype()));
  }
}

absl::StatusOr<Buffer> Fetcher::Fetch(TensorId tensor, Footing footing, Stream* stream) {
  for (std::uint64_t outdated = 0;;) {
    ASSIGN_OR_RETURN(const JobView view, session_.AwaitUsable(outdated));
    absl::StatusOr<Buffer> weight = FetchAt(*view, tensor, footing, stream);
    // A write starts only when every trainer has been told, so one that we have not heard of
    // cannot have touched these bytes.
    if (!absl::IsAborted(weight.status()) && FrozenSince(*session_.view()) == FrozenSince(*view)) {
      return weight;
    }
    outdated = view->serial();
  }
}

absl::StatusOr<Buffer> Fetcher::FetchAt(const v1::JobView& view, TensorId tensor, Footing footing,
                                        Stream* stream) {
  const bool trainable = TensorOf(spec_, tensor).trainable();
  const bool safe_from_updates =
      footing != Footing::kNone || (!trainable && FrozenSince(view) <= view.stamp().version());
  const Waiter& waiter = session_.waiter();
  StepClock::Span span(clock_, StepClock::Wait::kWeights);
  const auto blame_any_update = [&] {
    if (router_.MayBeUpdating(view.stamp(), tensor)) span.kind = StepClock::Wait::kUpdate;
  };
  const bool in_place = device_.is_host() ? safe_from_updates : footing == Footing::kInPass;
  if (std::optional<Buffer> mapped = in_place ? router_.Mapped(tensor, device_) : std::nullopt) {
    const bool is_constant = !trainable && view.patched() <= view.revision();
    blame_any_update();
    RETURN_IF_ERROR(waiter.Wait(router_.AwaitVersion(view.stamp(), tensor, is_constant)));
    Count(&Traffic::mapped_reads);
    return *std::move(mapped);
  }

  ASSIGN_OR_RETURN(const std::shared_ptr<Copy> copy, Request(view, tensor, stream));
  absl::Status status = waiter.Wait(copy->arrival);
  if (trainable) blame_any_update();
  for (const transport::Completion& part : copy->arrival) {
    if (!status.ok() || (footing == Footing::kInPass && copy->whole)) break;
    for (const Event& copied : part.queued_work()) {
      if (footing == Footing::kInPass) {
        stream->WaitFor(copied);
      } else {
        status.Update(waiter.Wait(copied));
      }
    }
  }
  if (status.ok() && !safe_from_updates && !copy->whole) {
    status = waiter.Wait(router_.Confirm(view.stamp(), tensor));
  }
  if (!status.ok()) {
    const MutexLock lock(mutex_);
    cache_.Take(tensor);
    return status;
  }
  if (!copy->whole.exchange(true)) {
    if (const std::shared_ptr<Owner> hold = copy->hold.lock()) hold->reset();
  }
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
    RETURN_IF_ERROR(Reserve(view, {tensor, due}, /*guess=*/std::nullopt, alone));
    Gather(view, alone);
    copy = alone.copies.front();
  }
  Prefetch(view, tensor, stream);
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
    // The last tensor may reach past the window, or a large one would never be prefetched.
    if (ahead_bytes >= window) break;
    ahead_bytes += bytes_[next];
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

void Fetcher::Prefetch(const v1::JobView& view, TensorId in_use, Stream* stream) {
  Batch batch{stream};
  for (const Wanted& next : PlanPrefetch(view, in_use, stream)) {
    if (!Reserve(view, next, Cache::Guess{next.due, in_use}, batch).ok()) break;
    if (batch.bytes >= pace_.batch_bytes) Gather(view, std::exchange(batch, {stream}));
  }
  Gather(view, batch);
}

std::shared_ptr<Copy> Fetcher::FindCurrent(const v1::JobView& view, TensorId tensor,
                                           const Stream* stream) const {
  std::shared_ptr<Copy> copy = cache_.Find(tensor);
  if (!copy || copy->stream != stream) return nullptr;
  if (copy->version >= view.stamp().version()) return copy;
  if (TensorOf(spec_, tensor).trainable() || copy->version < FrozenSince(view)) return nullptr;
  // This is a frozen weight from before the last step. It is usable only if its gather succeeded,
  // which a stale trainable tensor in the same batch may have prevented.
  const bool arrived = std::ranges::all_of(
      copy->arrival, [](const auto& part) { return part.Poll() == absl::OkStatus(); });
  return arrived ? copy : nullptr;
}

absl::Status Fetcher::Reserve(const v1::JobView& view, Wanted wanted,
                              std::optional<Cache::Guess> guess, Batch& batch) {
  const auto [tensor, due] = wanted;
  Buffer memory;
  // An outdated copy that nothing else refers to is refilled, which spares faulting pages in.
  if (const std::shared_ptr<Copy> outdated = cache_.Take(tensor);
      outdated.use_count() == 1 && outdated->memory.owner.use_count() == 1 &&
      outdated->stream == batch.stream) {
    memory = outdated->memory;
  } else {
    const bool fits = cache_.MakeRoom(bytes_[tensor], forecast_.now(), guess);
    if (guess && !fits) return ResourceExhausted("the cache is full");
    ASSIGN_OR_RETURN(memory, allocate_(bytes_[tensor]));
  }
  const auto hold = std::make_shared<Owner>(memory.owner);
  batch.into.push_back({tensor, v1::WEIGHT, TensorOf(spec_, tensor).dtype(), {memory.view, hold}});
  batch.copies.push_back(
      std::make_shared<Copy>(std::move(memory), view.stamp().version(), batch.stream));
  batch.copies.back()->hold = hold;
  batch.bytes += bytes_[tensor];
  cache_.Insert(tensor, batch.copies.back(), due);
  return absl::OkStatus();
}

void Fetcher::Gather(const v1::JobView& view, const Batch& batch) {
  if (batch.into.empty()) return;
  Count(&Traffic::gather_calls);
  Count(&Traffic::gathered_bytes, batch.bytes);
  const Pending arrival = router_.Pull(view.stamp(), batch.into,
                                       batch.stream != nullptr ? batch.stream->Record() : Event());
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
