#include "server/shard/backlog.h"

#include <utility>

#include "core/mutex.h"

namespace paramd::server {

class Backlog::Batch final : public Event::State {
 public:
  explicit Batch(Stream& stream) : stream_(&stream) {}

  // Returns false if the batch has been launched.
  bool Append(const std::vector<kernels::AccumulateSegment>& segments, const Owner& payload) {
    const MutexLock lock(mutex_);
    if (stream_ == nullptr) return false;
    segments_.insert(segments_.end(), segments.begin(), segments.end());
    payloads_.push_back(payload);
    return true;
  }

  // Only the first call queues anything.
  Event Launch() {
    const MutexLock lock(mutex_);
    if (Stream* const stream = std::exchange(stream_, nullptr)) {
      stream->Accumulate(std::exchange(segments_, {}));
      added_ = stream->Record();
    }
    return added_;
  }

  void DropUnlessLaunched() {
    const MutexLock lock(mutex_);
    if (std::exchange(stream_, nullptr) != nullptr) payloads_.clear();
  }

  bool Reached() override {
    const MutexLock lock(mutex_);
    return stream_ == nullptr && added_.Reached();
  }

  absl::Status Wait() override {
    absl::Status status = Launch().Wait();
    const MutexLock lock(mutex_);
    payloads_.clear();
    return status;
  }

 private:
  Mutex mutex_;
  Stream* stream_ ABSL_GUARDED_BY(mutex_);  // Null once the batch is launched or dropped.
  std::vector<kernels::AccumulateSegment> segments_ ABSL_GUARDED_BY(mutex_);
  std::vector<Owner> payloads_ ABSL_GUARDED_BY(mutex_);
  Event added_ ABSL_GUARDED_BY(mutex_);
};

Event Backlog::Take(const std::vector<kernels::AccumulateSegment>& segments, const Owner& payload) {
  while (!latest_ || !latest_->Append(segments, payload))
    latest_ = std::make_shared<Batch>(stream_);
  return Event(latest_);
}

Event Backlog::Flush() {
  if (latest_) latest_->Launch();
  return Event(std::exchange(latest_, nullptr));
}

void Backlog::Drop() {
  if (latest_) std::exchange(latest_, nullptr)->DropUnlessLaunched();
}

}  // namespace paramd::server
