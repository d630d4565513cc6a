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

absl::StatusOr<SharedMemory> CreateLastingMemory(std::size_t bytes, bool exportable) {
  RETURN_IF_ERROR(CheckRoomForDescriptor());
  // The kernel refuses private memory that it could never back, but accepts any shared size.
  if (bytes >= kSmallBytes) RETURN_IF_ERROR(MapPrivate(bytes).status());
  return CreateSharedMemory(exportable ? "paramd-weights" : "paramd-state", bytes,
                            Access::kReadOnly);
}

absl::StatusOr<UniqueFd> OpenForExport(int fd, bool exportable) {
  if (!exportable) return FailedPrecondition("the memory is private");
  RETURN_IF_ERROR(CheckRoomForDescriptor());
  return ReopenReadOnly(fd);
}

Arena LastingArena(SharedMemory shared, bool exportable) {
  absl::StatusOr<UniqueFd> reader = OpenForExport(shared.fd.get(), exportable);
  Arena arena{.memory = {shared.memory.view},
              .export_fd = reader.ok() ? absl::StatusOr<int>(reader->get()) : reader.status(),
              .lasting_fd = shared.fd.get()};
  arena.memory.owner = std::make_shared<std::pair<SharedMemory, absl::StatusOr<UniqueFd>>>(
      std::move(shared), std::move(reader));
  return arena;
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
    Arena arena;
    if (absl::StatusOr<SharedMemory> shared = CreateLastingMemory(bytes, exportable); shared.ok()) {
      arena = LastingArena(*std::move(shared), exportable);
      PreferHugePages(arena.memory.view);
    } else {
      ASSIGN_OR_RETURN(arena.memory, MapPrivate(bytes));
      arena.export_fd = shared.status();
      arena.lasting_fd = shared.status();
    }
    RETURN_IF_ERROR(Populate(arena.memory.view));
    return arena;
  }

  absl::StatusOr<Arena> AdoptArena(UniqueFd fd, std::size_t bytes, Tier /*tier*/,
                                   bool exportable) override {
    RETURN_IF_ERROR(CheckRoomForBytes(bytes));
    ASSIGN_OR_RETURN(SharedMemory shared, AdoptSharedMemory(std::move(fd), bytes));
    return LastingArena(std::move(shared), exportable);
  }

  std::size_t JournalLanes(std::uint64_t elements) const override {
    return kernels::cpu::JournalLanes(elements, *pool_);
  }

  std::unique_ptr<Stream> NewStream() override { return NewHostStream(pool_); }

  std::size_t MeasureWorkspaceBytes(std::span<const kernels::NormSegment> segments) const override {
    return kernels::cpu::MeasureWorkspace(segments) * sizeof(double);
  }

 private:
  std::shared_ptr<kernels::cpu::ThreadPool> pool_;
  std::shared_ptr<Recycler> recycler_ = std::make_shared<Recycler>(MapPrivate, kKeptBytes);
};

}  // namespace

std::shared_ptr<Device> NewHostDevice(int threads) { return std::make_shared<HostDevice>(threads); }

}  // namespace paramd
