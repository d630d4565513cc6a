#include "core/cuda/lasting_memory.h"

#include <fcntl.h>

#include <algorithm>
#include <cstdint>
#include <memory>

#include "absl/cleanup/cleanup.h"
#include "core/cuda/driver.h"
#include "core/headroom.h"
#include "core/status.h"

namespace paramd::cuda {
namespace {

constexpr CUmemAllocationHandleType kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

// Calls a function of the driver. An error names the function.
#define CALL_DRIVER(name, ...) CallDriver<decltype(name)>(#name, __VA_ARGS__)

template <typename Function, typename... Arguments>
absl::Status CallDriver(const char* name, Arguments... arguments) {
  auto* const function = FindInDriver<Function>(name);
  if (function == nullptr) return FailedPrecondition("the NVIDIA driver lacks ", name);
  const CUresult result = function(arguments...);
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* text = nullptr;
  if (auto* const describe = FindInDriver<decltype(cuGetErrorString)>("cuGetErrorString")) {
    describe(result, &text);
  }
  return {result == CUDA_ERROR_OUT_OF_MEMORY ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kFailedPrecondition,
          absl::StrCat(name, ": ", text == nullptr ? "unknown error" : text)};
}

CUmemAllocationProp PropertiesOn(DeviceId gpu) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = kDescriptor;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = gpu.index;
  return properties;
}

absl::StatusOr<std::size_t> RoundedSize(DeviceId gpu, std::size_t bytes) {
  const CUmemAllocationProp properties = PropertiesOn(gpu);
  std::size_t unit = 0;
  RETURN_IF_ERROR(CALL_DRIVER(cuMemGetAllocationGranularity, &unit, &properties,
                              CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  return (std::max<std::size_t>(bytes, 1) + unit - 1) / unit * unit;
}

// A range of GPU addresses, and the memory that is mapped there.
class Mapping {
 public:
  Mapping(DeviceId gpu, std::size_t size) : gpu_(gpu), size_(size) {}
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  // These calls fail only if the GPU has failed, or the process is ending.
  ~Mapping() {
    const CurrentGpu current(gpu_.index);
    if (is_mapped_) CALL_DRIVER(cuMemUnmap, address_, size_).IgnoreError();
    if (address_ != 0) CALL_DRIVER(cuMemAddressFree, address_, size_).IgnoreError();
  }

  absl::StatusOr<View> Map(CUmemGenericAllocationHandle handle, Access access) {
    RETURN_IF_ERROR(CALL_DRIVER(cuMemAddressReserve, &address_, size_, /*alignment=*/0,
                                /*addr=*/0, /*flags=*/0));
    RETURN_IF_ERROR(CALL_DRIVER(cuMemMap, address_, size_, /*offset=*/0, handle, /*flags=*/0));
    is_mapped_ = true;
    const CUmemAccessDesc grant{PropertiesOn(gpu_).location,
                                access == Access::kReadOnly ? CU_MEM_ACCESS_FLAGS_PROT_READ
                                                            : CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    RETURN_IF_ERROR(CALL_DRIVER(cuMemSetAccess, address_, size_, &grant, /*count=*/1));
    CUmemAllocationProp properties{};
    RETURN_IF_ERROR(CALL_DRIVER(cuMemGetAllocationPropertiesFromHandle, &properties, handle));
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers.
    return View({DeviceId::Kind::kCuda, properties.location.id}, reinterpret_cast<void*>(address_),
                size_);
  }

 private:
  const DeviceId gpu_;
  const std::size_t size_;
  CUdeviceptr address_ = 0;
  bool is_mapped_ = false;
};

// The mapping keeps the memory alive by itself, so the handle may be released afterwards.
absl::StatusOr<Buffer> MapHandle(DeviceId gpu, CUmemGenericAllocationHandle handle,
                                 std::size_t size, Access access) {
  auto mapping = std::make_shared<Mapping>(gpu, size);
  ASSIGN_OR_RETURN(const View view, mapping->Map(handle, access));
  return Buffer{view, std::move(mapping)};
}

absl::StatusOr<Buffer> MapDescriptor(const Context& context, int fd, std::size_t bytes,
                                     Access access) {
  const CurrentGpu current = context.MakeCurrent();
  ASSIGN_OR_RETURN(const std::size_t size, RoundedSize(context.id(), bytes));
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes the descriptor as a pointer.
  void* const shareable = reinterpret_cast<void*>(static_cast<std::intptr_t>(fd));
  CUmemGenericAllocationHandle handle = 0;
  RETURN_IF_ERROR(CALL_DRIVER(cuMemImportFromShareableHandle, &handle, shareable, kDescriptor));
  const absl::Cleanup release = [&] { CALL_DRIVER(cuMemRelease, handle).IgnoreError(); };
  ASSIGN_OR_RETURN(const Buffer memory, MapHandle(context.id(), handle, size, access));
  return memory.Slice(0, bytes);
}

}  // namespace

absl::StatusOr<SharedMemory> CreateLastingMemory(const Context& context, std::size_t bytes) {
  RETURN_IF_ERROR(CheckRoomForDescriptor());
  const CurrentGpu current = context.MakeCurrent();
  ASSIGN_OR_RETURN(const std::size_t size, RoundedSize(context.id(), bytes));
  const CUmemAllocationProp properties = PropertiesOn(context.id());
  CUmemGenericAllocationHandle handle = 0;
  RETURN_IF_ERROR(CALL_DRIVER(cuMemCreate, &handle, size, &properties, /*flags=*/0));
  const absl::Cleanup release = [&] { CALL_DRIVER(cuMemRelease, handle).IgnoreError(); };

  int exported = -1;
  RETURN_IF_ERROR(
      CALL_DRIVER(cuMemExportToShareableHandle, &exported, handle, kDescriptor, /*flags=*/0));
  UniqueFd fd(exported);
  if (fcntl(fd.get(), F_SETFD, FD_CLOEXEC) != 0) return ErrnoError("cannot export GPU memory");
  ASSIGN_OR_RETURN(const Buffer memory, MapHandle(context.id(), handle, size, Access::kReadWrite));
  return SharedMemory{memory.Slice(0, bytes), std::move(fd)};
}

absl::StatusOr<SharedMemory> AdoptLastingMemory(const Context& context, UniqueFd fd,
                                                std::size_t bytes) {
  ASSIGN_OR_RETURN(Buffer memory, MapDescriptor(context, fd.get(), bytes, Access::kReadWrite));
  if (memory.view.device() != context.id()) return FailedPrecondition("it is on another GPU");
  return SharedMemory{std::move(memory), std::move(fd)};
}

absl::StatusOr<Buffer> ImportLastingMemory(const Context& context, int fd, std::size_t bytes,
                                           Access access) {
  ASSIGN_OR_RETURN(Buffer memory, MapDescriptor(context, fd, bytes, access));
  // torch lets go of a weight as soon as the kernel that reads it is queued.
  auto unmap = [index = context.id().index, held = memory.owner](const void*) mutable {
    const CurrentGpu current(index);
    cudaDeviceSynchronize();  // This fails only if the GPU has failed, or the process is ending.
    held.reset();
  };
  return Buffer{memory.view, Owner(memory.owner.get(), std::move(unmap))};
}

#undef CALL_DRIVER

}  // namespace paramd::cuda
