#include "core/host_device.h"

#include <list>
#include <new>

#include "core/host_stream.h"
#include "core/limits.h"
#include "core/mapping.h"
#include "core/mutex.h"
#include "kernels/cpu/optimizer.h"

namespace paramd {
namespace {

constexpr std::size_t kSmallBytes = 64 * kKiB;
constexpr std::align_val_t kAlignment{64};

// Recently freed buffers. A model asks for the same few sizes over and over, and faulting in fresh
// pages costs more than filling them.
class Spares {
 public:
  absl::StatusOr<Buffer> Take(std::size_t bytes) {
    {
      const MutexLock lock(mutex_);
      for (auto spare = newest_first_.begin(); spare != newest_first_.end(); ++spare) {
        if (spare->view.size() != bytes) continue;
        Buffer buffer = std::move(*spare);
        newest_first_.erase(spare);
        bytes_ -= bytes;
        return buffer;
      }
    }
    return MapPrivate(bytes);
  }

  void Give(Buffer buffer) {
    if (buffer.view.size() > kMaxBytes) return;
    const MutexLock lock(mutex_);
    bytes_ += buffer.view.size();
    newest_first_.push_front(std::move(buffer));
    while (bytes_ > kMaxBytes) {
      bytes_ -= newest_first_.back().view.size();
      newest_first_.pop_back();
    }
  }

 private:
  static constexpr std::size_t kMaxBytes = 32 * kMiB;

  Mutex mutex_;
  std::list<Buffer> newest_first_ ABSL_GUARDED_BY(mutex_);
  std::size_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

class HostDevice final : public Device {
 public:
  explicit HostDevice(int threads) : pool_(std::make_shared<kernels::cpu::ThreadPool>(threads)) {}

  DeviceId id() const override { return {}; }

  absl::StatusOr<Buffer> Allocate(std::size_t bytes) override {
    if (bytes < kSmallBytes) {
      void* address = ::operator new(bytes, kAlignment);
      return Buffer{View(DeviceId{}, address, bytes),
                    Owner(address, [](void* start) { ::operator delete(start, kAlignment); })};
    }
    ASSIGN_OR_RETURN(Buffer buffer, spares_->Take(bytes));
    const View view = buffer.view;
    return Buffer{view, Owner(view.KernelArgument(),
                              [spares = spares_, buffer = std::move(buffer)](void*) mutable {
                                spares->Give(std::move(buffer));
                              })};
  }

  absl::StatusOr<Arena> AllocateArena(std::size_t bytes, bool exportable) override {
    absl::StatusOr<SharedMemory> shared = FailedPrecondition("the memory is private");
    if (exportable) shared = CreateSharedMemory("paramd-weights", bytes, Access::kReadOnly);
    Arena arena;
    if (shared.ok()) {
      const auto owner = std::make_shared<SharedMemory>(*std::move(shared));
      arena = {{owner->memory.view, owner}, owner->fd.get()};
    } else {
      ASSIGN_OR_RETURN(arena.memory, MapPrivate(bytes));
      arena.export_fd = shared.status();
    }
    RETURN_IF_ERROR(Populate(arena.memory.view));
    return arena;
  }

  std::unique_ptr<Stream> NewStream() override { return NewHostStream(pool_); }

  std::size_t SumSquaresWorkspaceBytes(
      std::span<const kernels::NormSegment> segments) const override {
    return kernels::cpu::SumSquaresWorkspace(segments) * sizeof(double);
  }

 private:
  std::shared_ptr<kernels::cpu::ThreadPool> pool_;
  std::shared_ptr<Spares> spares_ = std::make_shared<Spares>();
};

}  // namespace

std::shared_ptr<Device> NewHostDevice(int threads) { return std::make_shared<HostDevice>(threads); }

}  // namespace paramd
