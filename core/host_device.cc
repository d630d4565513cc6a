#include "core/host_device.h"

#include <new>

#include "core/headroom.h"
#include "core/host_stream.h"
#include "core/limits.h"
#include "core/mapping.h"
#include "core/recycler.h"
#include "core/status.h"
#include "kernels/cpu/optimizer.h"

namespace paramd {
namespace {

constexpr std::size_t kSmallBytes = 64 * kKiB;
constexpr std::size_t kKeptBytes = 32 * kMiB;
constexpr std::align_val_t kAlignment{64};

absl::StatusOr<SharedMemory> ShareWeights(std::size_t bytes) {
  RETURN_IF_ERROR(CheckRoomForDescriptor());
  return CreateSharedMemory("paramd-weights", bytes, Access::kReadOnly);
}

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
    return recycler_->Allocate(bytes);
  }

  absl::StatusOr<Buffer> AllocateStaging(std::size_t bytes) override { return Allocate(bytes); }

  absl::StatusOr<Buffer> Pin(Buffer memory, Access /*access*/) override { return memory; }

  absl::StatusOr<Arena> AllocateArena(std::size_t bytes, Tier /*tier*/, bool exportable) override {
    RETURN_IF_ERROR(CheckRoomForBytes(bytes));
    absl::StatusOr<SharedMemory> shared = FailedPrecondition("the memory is private");
    if (exportable) shared = ShareWeights(bytes);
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
    return (1 + kernels::cpu::SumSquaresWorkspace(segments)) * sizeof(double);
  }

 private:
  std::shared_ptr<kernels::cpu::ThreadPool> pool_;
  std::shared_ptr<Recycler> recycler_ = std::make_shared<Recycler>(MapPrivate, kKeptBytes);
};

}  // namespace

std::shared_ptr<Device> NewHostDevice(int threads) { return std::make_shared<HostDevice>(threads); }

}  // namespace paramd
