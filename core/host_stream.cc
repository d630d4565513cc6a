#include "core/host_stream.h"

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>

#include "absl/container/flat_hash_set.h"
#include "core/mutex.h"
#include "core/status.h"
#include "kernels/cpu/optimizer.h"

namespace paramd {
namespace {

// Tasks that run in order, one at a time, on the threads that wait for them.
class LazyQueue {
 public:
  void Push(std::function<void()> task) {
    const MutexLock lock(mutex_);
    tasks_.push_back(std::move(task));
    ++pushed_;
  }

  std::uint64_t pushed() {
    const MutexLock lock(mutex_);
    return pushed_;
  }

  bool HasRun(std::uint64_t count) {
    const MutexLock lock(mutex_);
    return finished_ >= count;
  }

  // Records a failure. Host work cannot fail, but GPU work that it waits for can.
  void Note(const absl::Status& status) {
    const MutexLock lock(mutex_);
    failure_.Update(status);
  }

  absl::Status failure() {
    const MutexLock lock(mutex_);
    return failure_;
  }

  void RunUntil(std::uint64_t count) {
    while (std::function<void()> task = Take(count)) {
      std::exchange(task, nullptr)();
      const MutexLock lock(mutex_);
      running_ = false;
      ++finished_;
      changed_.NotifyAll();
    }
  }

 private:
  // Waits until no other thread runs a task, and returns the next one. Returns null once `count`
  // tasks have run.
  std::function<void()> Take(std::uint64_t count) {
    const MutexLock lock(mutex_);
    while (running_ && finished_ < count) changed_.Wait(mutex_);
    if (finished_ >= count) return nullptr;
    running_ = true;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  Mutex mutex_;
  CondVar changed_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  std::uint64_t pushed_ ABSL_GUARDED_BY(mutex_) = 0;
  std::uint64_t finished_ ABSL_GUARDED_BY(mutex_) = 0;
  bool running_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

class HostEvent final : public Event::State {
 public:
  explicit HostEvent(std::shared_ptr<LazyQueue> queue)
      : queue_(std::move(queue)), position_(queue_->pushed()) {}

  bool Reached() override { return queue_->HasRun(position_); }
  absl::Status Wait() override {
    queue_->RunUntil(position_);
    return queue_->failure();
  }

 private:
  std::shared_ptr<LazyQueue> queue_;
  std::uint64_t position_;
};

class HostStream final : public Stream {
 public:
  explicit HostStream(std::shared_ptr<kernels::cpu::ThreadPool> pool) : pool_(std::move(pool)) {}
  ~HostStream() override { queue_->RunUntil(queue_->pushed()); }

  void Copy(View to, View from) override {
    PARAMD_CHECK(to.size() == from.size());
    queue_->Push([to, from] { std::ranges::copy(from.HostBytes(), to.HostBytes().begin()); });
  }

  void Clear(View memory) override {
    queue_->Push([memory] { std::ranges::fill(memory.HostBytes(), std::byte{0}); });
  }

  void Convert(std::vector<kernels::ConvertSegment> segments) override {
    queue_->Push([this, work = std::move(segments)] { kernels::cpu::Convert(work, *pool_); });
  }

  void Accumulate(std::vector<kernels::AccumulateSegment> segments) override {
    queue_->Push([this, work = std::move(segments)] {
      // The segments of one launch must not overlap.
      for (std::span<const kernels::AccumulateSegment> rest = work; !rest.empty();) {
        absl::flat_hash_set<const float*> sums;
        while (sums.size() < rest.size() && sums.insert(rest[sums.size()].sum).second) {
        }
        kernels::cpu::Accumulate(rest.first(sums.size()), *pool_);
        rest = rest.subspan(sums.size());
      }
    });
  }

  void Update(std::vector<kernels::UpdateSegment> segments, kernels::Journal journal) override {
    queue_->Push([this, work = std::move(segments), journal] {
      kernels::cpu::Update(work, journal, *pool_);
    });
  }

  void UndoTornTiles(std::vector<kernels::UpdateSegment> segments,
                     kernels::Journal journal) override {
    queue_->Push(
        [work = std::move(segments), journal] { kernels::cpu::UndoTornTiles(work, journal); });
  }

  void Rescale(std::vector<kernels::RescaleSegment> segments) override {
    queue_->Push([this, work = std::move(segments)] { kernels::cpu::Rescale(work, *pool_); });
  }

  void Measure(std::vector<kernels::NormSegment> segments, kernels::VectorNorm norm,
               View workspace) override {
    queue_->Push([this, work = std::move(segments), norm, workspace] {
      const std::span doubles(workspace.KernelArgument<double>(),
                              workspace.size() / sizeof(double));
      kernels::cpu::Measure(work, norm, doubles, *pool_);
    });
  }

  absl::Status Launch(absl::FunctionRef<absl::Status(void*)> /*launch*/) override {
    return FailedPrecondition("this needs a GPU");
  }

  void WaitFor(Event event) override {
    queue_->Push([this, event = std::move(event)] { queue_->Note(event.Wait()); });
  }

  Event Record() override { return Event(std::make_shared<HostEvent>(queue_)); }

 private:
  std::shared_ptr<kernels::cpu::ThreadPool> pool_;
  std::shared_ptr<LazyQueue> queue_ = std::make_shared<LazyQueue>();
};

}  // namespace

std::unique_ptr<Stream> NewHostStream(std::shared_ptr<kernels::cpu::ThreadPool> pool) {
  return std::make_unique<HostStream>(std::move(pool));
}

}  // namespace paramd
