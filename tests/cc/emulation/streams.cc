#include "tests/cc/emulation/streams.h"

#include <sys/mman.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "tests/cc/emulation/counts.h"
#include "tests/cc/emulation/gpus.h"
#include "tests/cc/emulation/memory.h"

namespace paramd::emulation {
namespace {

class Queue {
 public:
  void Push(Task task) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
  }

  std::size_t end() {
    const std::lock_guard lock(mutex_);
    return finished_ + tasks_.size();
  }

  bool HasReached(std::size_t position) {
    const std::lock_guard lock(mutex_);
    return finished_ >= position;
  }

  // Runs what it can of the tasks before `position`, and says whether that was all.
  bool Advance(std::size_t position) {
    std::unique_lock lock(mutex_);
    for (; finished_ < position; ++finished_, tasks_.pop_front()) {
      if (std::exchange(running_, true)) return false;
      const Task& task = tasks_.front();
      lock.unlock();
      const bool done = task();
      lock.lock();
      running_ = false;
      if (!done) return false;
    }
    return true;
  }

  cudaError_t Finish(std::size_t position) {
    while (!Advance(position)) std::this_thread::sleep_for(std::chrono::microseconds(100));
    return WaitResult();
  }

 private:
  std::mutex mutex_;
  std::deque<Task> tasks_;
  std::size_t finished_ = 0;
  bool running_ = false;
};

// Every stream's queue, by GPU.
struct AllQueues {
  std::mutex mutex;
  std::array<std::vector<std::weak_ptr<Queue>>, kGpuCount> of_gpu;
};

AllQueues& TheQueues() {
  static auto* const kQueues = new AllQueues;
  return *kQueues;
}

std::shared_ptr<Queue> NewQueue(int gpu) {
  auto queue = std::make_shared<Queue>();
  const std::lock_guard lock(TheQueues().mutex);
  std::erase_if(TheQueues().of_gpu.at(gpu), [](const auto& each) { return each.expired(); });
  TheQueues().of_gpu.at(gpu).push_back(queue);
  return queue;
}

}  // namespace
}  // namespace paramd::emulation

namespace emulation = paramd::emulation;

// NOLINTBEGIN(readability-*): the names are CUDA's.
struct CUstream_st {
  int gpu = emulation::CurrentGpu();
  std::shared_ptr<emulation::Queue> queue = emulation::NewQueue(gpu);
};

struct CUevent_st {
  int gpu = emulation::CurrentGpu();
  std::shared_ptr<emulation::Queue> queue;
  std::size_t position = 0;
  std::atomic<int> queries = 0;
};

namespace {

CUstream_st& StreamOf(cudaStream_t stream) {
  static auto& defaults =
      *new std::array<CUstream_st, emulation::kGpuCount>{{{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}}};
  return stream != nullptr ? *stream : defaults.at(emulation::CurrentGpu());
}

}  // namespace

cudaError_t emulation::Enqueue(cudaStream_t stream, Task task) {
  if (StreamOf(stream).gpu != CurrentGpu()) return cudaErrorInvalidResourceHandle;
  StreamOf(stream).queue->Push(std::move(task));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = new CUstream_st;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  emulation::Queue& queue = *StreamOf(stream).queue;
  return queue.Finish(queue.end());
}

cudaError_t cudaDeviceSynchronize() {
  std::unique_lock lock(emulation::TheQueues().mutex);
  const std::vector queues = emulation::TheQueues().of_gpu.at(emulation::CurrentGpu());
  lock.unlock();
  for (const auto& each : queues) {
    if (const auto queue = each.lock()) queue->Finish(queue->end());
  }
  return emulation::WaitResult();
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  cudaStreamSynchronize(stream);  // Its queued work must still run.
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return emulation::Enqueue(stream, [queue = event->queue, position = event->position] {
    return queue->Advance(position);
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (event->gpu != StreamOf(stream).gpu) return cudaErrorInvalidResourceHandle;
  event->queue = StreamOf(stream).queue;
  event->position = event->queue->end();
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return event->queue->Finish(event->position);
}

// The first few queries run no work, but a caller that keeps polling must succeed in the end.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const bool reached = ++event->queries > 3 ? event->queue->Advance(event->position)
                                            : event->queue->HasReached(event->position);
  return reached ? emulation::WaitResult() : cudaErrorNotReady;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return emulation::Enqueue(stream, [=, gpu = emulation::CurrentGpu()] {
    const emulation::MemoryMap memory;
    const auto is_host = [&](const void* address) {
      const emulation::Region* const region = memory.Find(address, bytes);
      if (region != nullptr && region->read_only && address == to) {
        emulation::Die("a copy wrote to read-only memory");
      }
      return region == nullptr || region->gpu == emulation::Region::kPinned;
    };
    emulation::OwnCounts(gpu).copied_bytes += bytes;
    if (is_host(to) != is_host(from)) emulation::OwnCounts(gpu).pcie_bytes += bytes;
    std::memcpy(memory.Contents(to, bytes), memory.Contents(from, bytes), bytes);
    return true;
  });
}

cudaError_t cudaMemsetAsync(void* address, int value, std::size_t bytes, cudaStream_t stream) {
  return emulation::Enqueue(stream, [=] {
    const emulation::MemoryMap memory;
    std::byte* const contents = memory.Contents(address, bytes);
    // Dropping whole pages zeroes them too, and keeps a ring that is hardly used cheap.
    if (value != 0 || bytes % (1 << 20) != 0 || madvise(contents, bytes, MADV_REMOVE) != 0) {
      std::memset(contents, value, bytes);
    }
    return true;
  });
}
// NOLINTEND(readability-*)
