#include "core/gpu.h"

#include <algorithm>
#include <functional>

#include "core/cuda/context.h"
#include "core/cuda/lasting_memory.h"
#include "core/cuda/numa.h"
#include "core/cuda/stream.h"
#include "core/host_device.h"
#include "core/limits.h"
#include "core/recycler.h"
#include "core/status.h"
#include "core/text.h"
#include "kernels/cuda/optimizer.h"

namespace paramd {
namespace cuda {
namespace {

constexpr std::size_t kKeptStagingBytes = 64 * kMiB;

// Returns an owner that calls `release` on `address` when its last copy is gone, and only then
// drops `held`.
Owner Releasing(std::shared_ptr<Context> context, void* address, cudaError_t (*release)(void*),
                Owner held = nullptr) {
  return {address,
          [context = std::move(context), release, held = std::move(held)](void* start) mutable {
            const CurrentGpu current = context->MakeCurrent();
            release(start);  // This fails only if the GPU has failed, or the process is ending.
            held.reset();
          }};
}

absl::StatusOr<Buffer> Pin(const std::shared_ptr<Context>& context, Buffer memory, Access access) {
  const std::span<std::byte> bytes = memory.view.HostBytes();
  if (bytes.empty()) return memory;
  const CurrentGpu current = context->MakeCurrent();
  const unsigned flags = cudaHostRegisterPortable | cudaHostRegisterMapped |
                         (access == Access::kReadOnly ? cudaHostRegisterReadOnly : 0);
  RETURN_IF_ERROR(ToStatus(cudaHostRegister(bytes.data(), bytes.size(), flags),
                           "cannot pin " + FormatBytes(bytes.size()) + " of host memory"));
  return Buffer{memory.view,
                Releasing(context, bytes.data(), cudaHostUnregister, std::move(memory.owner))};
}

absl::StatusOr<Buffer> AllocatePinned(const std::shared_ptr<Context>& context, std::size_t bytes) {
  ASSIGN_OR_RETURN(Buffer memory, MapPrivate(bytes));
  return Pin(context, std::move(memory), Access::kReadWrite);
}

Arena ArenaOnGpu(SharedMemory lasting, bool exportable) {
  const auto owner = std::make_shared<SharedMemory>(std::move(lasting));
  Arena arena{{owner->memory.view, owner}, owner->fd.get(), owner->fd.get()};
  if (!exportable) arena.export_fd = FailedPrecondition("the memory is private");
  return arena;
}

class CudaGpu final : public Gpu {
 public:
  CudaGpu(std::shared_ptr<Context> context, std::uint64_t free_bytes, std::size_t l2_bytes)
      : context_(std::move(context)),
        free_bytes_(free_bytes),
        l2_bytes_(l2_bytes),
        staging_(std::make_shared<Recycler>(std::bind_front(AllocatePinned, context_),
                                            kKeptStagingBytes)) {}

  DeviceId id() const override { return context_->id(); }
  std::uint64_t free_bytes() const override { return free_bytes_; }

  absl::StatusOr<Buffer> Allocate(std::size_t bytes) override {
    const CurrentGpu current = context_->MakeCurrent();
    void* address = nullptr;
    if (const cudaError_t error = cudaMalloc(&address, std::max<std::size_t>(bytes, 1))) {
      std::size_t free = 0;
      std::size_t total = 0;
      cudaMemGetInfo(&free, &total);
      return ToStatus(error, absl::StrCat("cannot allocate ", FormatBytes(bytes), " on ",
                                          id().ToString(), ", which has ", FormatBytes(free),
                                          " of ", FormatBytes(total), " free"));
    }
    return Buffer{View(id(), address, bytes), Releasing(context_, address, cudaFree)};
  }

  absl::StatusOr<Buffer> AllocateStaging(std::size_t bytes) override {
    return staging_->Allocate(bytes);
  }

  absl::StatusOr<Buffer> Pin(Buffer memory, Access access) override {
    return cuda::Pin(context_, std::move(memory), access);
  }

  absl::StatusOr<Arena> AllocateArena(std::size_t bytes, Tier tier, bool exportable) override {
    if (tier == Tier::kPinnedHost) {
      const NearGpu near(id().index);
      return PinArena(NewHostDevice()->AllocateArena(bytes, tier, exportable));
    }
    Arena arena;
    if (absl::StatusOr<SharedMemory> lasting = CreateLastingMemory(*context_, bytes);
        lasting.ok()) {
      arena = ArenaOnGpu(*std::move(lasting), exportable);
    } else {
      ASSIGN_OR_RETURN(arena.memory, Allocate(bytes));
      arena.export_fd = lasting.status();
      arena.lasting_fd = Annotate(lasting.status(), "the GPU's memory cannot outlive this process");
    }
    const std::unique_ptr<Stream> stream = NewStream();
    stream->Clear(arena.memory.view);
    RETURN_IF_ERROR(stream->Record().Wait());
    return arena;
  }

  absl::StatusOr<Arena> AdoptArena(UniqueFd fd, std::size_t bytes, Tier tier,
                                   bool exportable) override {
    if (tier == Tier::kPinnedHost) {
      return PinArena(NewHostDevice()->AdoptArena(std::move(fd), bytes, tier, exportable));
    }
    absl::StatusOr<SharedMemory> lasting = AdoptLastingMemory(*context_, std::move(fd), bytes);
    RETURN_IF_ERROR(Annotate(lasting.status(), absl::StrCat("cannot adopt ", FormatBytes(bytes),
                                                            " on ", id().ToString())));
    return ArenaOnGpu(*std::move(lasting), exportable);
  }

  std::size_t JournalLanes(std::uint64_t elements) const override {
    return kernels::cuda::JournalLanes(elements, context_->multiprocessors(), l2_bytes_);
  }

  std::unique_ptr<Stream> NewStream() override { return cuda::NewStream(context_); }

  std::unique_ptr<Stream> BorrowStream(void* native) override {
    return cuda::BorrowStream(context_, static_cast<cudaStream_t>(native));
  }

  std::size_t MeasureWorkspaceBytes(std::span<const kernels::NormSegment> segments) const override {
    return kernels::cuda::MeasureWorkspace({segments.begin(), segments.end()},
                                           context_->multiprocessors()) *
           sizeof(double);
  }

  absl::StatusOr<Buffer> Import(int fd, std::size_t bytes, Access access) override {
    return ImportLastingMemory(*context_, fd, bytes, access);
  }

 private:
  absl::StatusOr<Arena> PinArena(absl::StatusOr<Arena> arena) {
    RETURN_IF_ERROR(arena.status());
    ASSIGN_OR_RETURN(arena->memory, Pin(std::move(arena->memory), Access::kReadWrite));
    return arena;
  }

  const std::shared_ptr<Context> context_;
  const std::uint64_t free_bytes_;
  const std::size_t l2_bytes_;
  const std::shared_ptr<Recycler> staging_;
};

absl::Status CheckPresent(int index, const std::string& action) {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return FailedPrecondition(action, ": this machine has no NVIDIA driver");
  }
  int count = 0;
  RETURN_IF_ERROR(ToStatus(cudaGetDeviceCount(&count), action));
  if (index >= 0 && index < count) return absl::OkStatus();
  return FailedPrecondition(action, ": ", count, count == 1 ? " GPU is" : " GPUs are", " visible");
}

absl::StatusOr<std::shared_ptr<Gpu>> Open(int index, OnGpuFailure on_failure) {
  const std::string action = absl::StrCat("cannot use cuda:", index);
  RETURN_IF_ERROR(CheckPresent(index, action));
  const auto attribute = [&](cudaDeviceAttr which) -> absl::StatusOr<int> {
    int value = 0;
    RETURN_IF_ERROR(ToStatus(cudaDeviceGetAttribute(&value, which, index), action));
    return value;
  };
  ASSIGN_OR_RETURN(const int major, attribute(cudaDevAttrComputeCapabilityMajor));
  ASSIGN_OR_RETURN(const int unified, attribute(cudaDevAttrCanUseHostPointerForRegisteredMem));
  ASSIGN_OR_RETURN(const int multiprocessors, attribute(cudaDevAttrMultiProcessorCount));
  ASSIGN_OR_RETURN(const int l2_bytes, attribute(cudaDevAttrL2CacheSize));
  if (major < 8) return FailedPrecondition(action, ": its compute capability is below 8.0");
  if (unified == 0) return FailedPrecondition(action, ": it cannot address pinned host memory");

  const CurrentGpu current(index);
  std::size_t free = 0;
  std::size_t total = 0;
  const cudaError_t opened = cudaSetDevice(index);
  if (opened == cudaErrorDevicesUnavailable && IsGpuExclusive(index)) {
    cudaGetLastError();  // Clears the error, which the next kernel launch would report again.
    return FailedPrecondition(
        action,
        ": it is in exclusive-process mode, and another process has it; put "
        "shards on the CPU or on GPUs of their own, or run `nvidia-smi -c 0`");
  }
  RETURN_IF_ERROR(ToStatus(opened, action));
  RETURN_IF_ERROR(ToStatus(cudaMemGetInfo(&free, &total), action));
  return std::make_shared<CudaGpu>(
      std::make_shared<Context>(index, multiprocessors, std::move(on_failure)), free, l2_bytes);
}

}  // namespace
}  // namespace cuda

absl::StatusOr<std::shared_ptr<Gpu>> OpenGpu(int index, OnGpuFailure on_failure) {
  return cuda::Open(index, std::move(on_failure));
}

bool IsGpuExclusive(int index) {
  int mode = cudaComputeModeDefault;
  return cuda::ToStatus(cudaDeviceGetAttribute(&mode, cudaDevAttrComputeMode, index), "").ok() &&
         mode == cudaComputeModeExclusiveProcess;
}

}  // namespace paramd
