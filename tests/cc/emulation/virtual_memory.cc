// The driver's cuMem functions. An allocation is a file in memory, whose name tells its GPU.
#include "tests/cc/emulation/virtual_memory.h"

#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "tests/cc/emulation/gpus.h"
#include "tests/cc/emulation/memory.h"

namespace paramd::emulation {
namespace {

constexpr std::size_t kGranularity = 2 << 20;
constexpr CUmemAllocationHandleType kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

using Flags = unsigned long long;  // NOLINT(google-runtime-int): the type is CUDA's.

struct Allocation {
  int fd;
  std::size_t bytes;
  int gpu;
  bool exportable;
  bool is_imported = false;
};

struct Reservation {
  std::size_t bytes;
  std::optional<Region> mapped;
  bool accessible = false;
};

struct Tables {
  std::mutex mutex;
  CUmemGenericAllocationHandle last_handle = 0;
  std::map<CUmemGenericAllocationHandle, Allocation> allocations;
  std::map<CUdeviceptr, Reservation> reservations;
};

Tables& TheTables() {
  static auto* const kTables = new Tables;
  return *kTables;
}

std::string FileName(int gpu) { return "emulated-gpu-" + std::to_string(gpu); }

bool IsWhole(std::size_t bytes) { return bytes > 0 && bytes % kGranularity == 0; }

bool IsGpu(const CUmemLocation& location) {
  return location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id >= 0 &&
         location.id < kGpuCount;
}

CUmemGenericAllocationHandle NewHandle(const Allocation& allocation) {
  const std::lock_guard lock(TheTables().mutex);
  TheTables().allocations[++TheTables().last_handle] = allocation;
  return TheTables().last_handle;
}

// The next two functions need the tables' lock.
Allocation& AllocationOf(CUmemGenericAllocationHandle handle) {
  const auto found = TheTables().allocations.find(handle);
  if (found == TheTables().allocations.end()) Die("a memory handle is not valid");
  return found->second;
}

Reservation& ReservationAt(CUdeviceptr address, std::size_t bytes) {
  const auto found = TheTables().reservations.find(address);
  if (found == TheTables().reservations.end() || found->second.bytes != bytes) {
    Die("only whole reserved ranges are emulated");
  }
  return found->second;
}

CUresult GetGranularity(std::size_t* granularity, const CUmemAllocationProp* properties,
                        CUmemAllocationGranularity_flags /*option*/) {
  if (!IsGpu(properties->location)) return CUDA_ERROR_INVALID_VALUE;
  *granularity = kGranularity;
  return CUDA_SUCCESS;
}

CUresult Create(CUmemGenericAllocationHandle* handle, std::size_t bytes,
                const CUmemAllocationProp* properties, Flags flags) {
  if (!IsWhole(bytes) || flags != 0 || properties->type != CU_MEM_ALLOCATION_TYPE_PINNED ||
      !IsGpu(properties->location)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const bool exportable = properties->requestedHandleTypes == kDescriptor;
  if (exportable && std::getenv("EMULATED_GPU_NO_EXPORT") != nullptr) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  const int gpu = properties->location.id;
  if (bytes > FreeBytes(gpu)) return CUDA_ERROR_OUT_OF_MEMORY;
  const int fd = memfd_create(FileName(gpu).c_str(), MFD_CLOEXEC);
  const std::string nans(4096, '\xff');
  if (ftruncate(fd, static_cast<off_t>(bytes)) != 0 || write(fd, nans.data(), nans.size()) < 0) {
    close(fd);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  *handle = NewHandle({fd, bytes, gpu, exportable});
  return CUDA_SUCCESS;
}

CUresult Release(CUmemGenericAllocationHandle handle) {
  const std::lock_guard lock(TheTables().mutex);
  close(AllocationOf(handle).fd);
  TheTables().allocations.erase(handle);
  return CUDA_SUCCESS;
}

CUresult Export(void* shareable, CUmemGenericAllocationHandle handle,
                CUmemAllocationHandleType type, Flags flags) {
  const std::lock_guard lock(TheTables().mutex);
  const Allocation& allocation = AllocationOf(handle);
  if (type != kDescriptor || flags != 0 || !allocation.exportable) return CUDA_ERROR_INVALID_VALUE;
  const int fd = dup(allocation.fd);
  *static_cast<int*>(shareable) = fd;
  return fd < 0 ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult Import(CUmemGenericAllocationHandle* handle, void* shareable,
                CUmemAllocationHandleType type) {
  const auto fd = static_cast<int>(reinterpret_cast<std::intptr_t>(shareable));
  struct stat file{};
  if (type != kDescriptor || fstat(fd, &file) != 0) return CUDA_ERROR_INVALID_VALUE;
  const std::string name = std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd));
  for (int gpu = 0; gpu < kGpuCount; ++gpu) {
    if (!name.starts_with("/memfd:" + FileName(gpu))) continue;
    *handle = NewHandle({fcntl(fd, F_DUPFD_CLOEXEC, 0), static_cast<std::size_t>(file.st_size), gpu,
                         /*exportable=*/false, /*is_imported=*/true});
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult GetProperties(CUmemAllocationProp* properties, CUmemGenericAllocationHandle handle) {
  const std::lock_guard lock(TheTables().mutex);
  *properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, AllocationOf(handle).gpu}};
  return CUDA_SUCCESS;
}

CUresult ReserveAddresses(CUdeviceptr* address, std::size_t bytes, std::size_t /*alignment*/,
                          CUdeviceptr /*hint*/, Flags flags) {
  if (!IsWhole(bytes) || flags != 0) return CUDA_ERROR_INVALID_VALUE;
  void* const start = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = reinterpret_cast<CUdeviceptr>(start);
  const std::lock_guard lock(TheTables().mutex);
  TheTables().reservations[*address] = {bytes};
  return CUDA_SUCCESS;
}

CUresult FreeAddresses(CUdeviceptr address, std::size_t bytes) {
  const std::lock_guard lock(TheTables().mutex);
  if (ReservationAt(address, bytes).mapped) Die("addresses were freed while mapped");
  TheTables().reservations.erase(address);
  munmap(reinterpret_cast<void*>(address), bytes);  // NOLINT(performance-no-int-to-ptr)
  return CUDA_SUCCESS;
}

CUresult Map(CUdeviceptr address, std::size_t bytes, std::size_t offset,
             CUmemGenericAllocationHandle handle, Flags flags) {
  const std::lock_guard lock(TheTables().mutex);
  const Allocation& allocation = AllocationOf(handle);
  Reservation& reservation = ReservationAt(address, bytes);
  if (reservation.mapped || flags != 0 || bytes > allocation.bytes) return CUDA_ERROR_INVALID_VALUE;
  if (offset != 0 || bytes < allocation.bytes) return CUDA_ERROR_NOT_SUPPORTED;
  void* const contents = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, allocation.fd, 0);
  if (contents == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  reservation.mapped = Region{
      .address = address,
      .bytes = bytes,
      .gpu = allocation.gpu,
      .contents = {static_cast<std::byte*>(contents), [=](std::byte* at) { munmap(at, bytes); }},
      .is_virtual = true,
      .is_imported = allocation.is_imported};
  return CUDA_SUCCESS;
}

// Only now can kernels and copies find the memory. Only copies reach a peer's, since a kernel that
// did would be slow.
CUresult SetAccess(CUdeviceptr address, std::size_t bytes, const CUmemAccessDesc* access,
                   std::size_t count) {
  const std::lock_guard lock(TheTables().mutex);
  Reservation& reservation = ReservationAt(address, bytes);
  if (count != 1 || reservation.accessible) Die("only one grant of access is emulated");
  if (!reservation.mapped || !IsGpu(access->location)) return CUDA_ERROR_INVALID_VALUE;
  if (access->location.id != reservation.mapped->gpu &&
      std::getenv("EMULATED_GPU_NO_PEERS") != nullptr) {
    return CUDA_ERROR_INVALID_DEVICE;
  }
  if (access->flags == CU_MEM_ACCESS_FLAGS_PROT_NONE) return CUDA_SUCCESS;
  reservation.mapped->read_only = access->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  AddRegion(*reservation.mapped);
  reservation.accessible = true;
  return CUDA_SUCCESS;
}

CUresult Unmap(CUdeviceptr address, std::size_t bytes) {
  const std::lock_guard lock(TheTables().mutex);
  Reservation& reservation = ReservationAt(address, bytes);
  if (!reservation.mapped) Die("addresses were unmapped twice");
  if (reservation.accessible) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    RemoveRegion(reinterpret_cast<void*>(address), [](const Region& r) { return r.is_virtual; });
  }
  reservation = {bytes};
  return CUDA_SUCCESS;
}

// Naming the type checks a function's signature against CUDA's header.
template <typename Function>
void* Erased(Function* function) {
  return reinterpret_cast<void*>(function);
}

}  // namespace

void* FindMemoryFunction(std::string_view name) {
#define FUNCTION(name, emulated) {#name, Erased<decltype(name)>(emulated)}
  static const auto& functions = *new std::map<std::string_view, void*>{
      FUNCTION(cuMemGetAllocationGranularity, GetGranularity),
      FUNCTION(cuMemCreate, Create),
      FUNCTION(cuMemRelease, Release),
      FUNCTION(cuMemExportToShareableHandle, Export),
      FUNCTION(cuMemImportFromShareableHandle, Import),
      FUNCTION(cuMemGetAllocationPropertiesFromHandle, GetProperties),
      FUNCTION(cuMemAddressReserve, ReserveAddresses),
      FUNCTION(cuMemAddressFree, FreeAddresses),
      FUNCTION(cuMemMap, Map),
      FUNCTION(cuMemSetAccess, SetAccess),
      FUNCTION(cuMemUnmap, Unmap)};
#undef FUNCTION
  const auto found = functions.find(name);
  return found == functions.end() ? nullptr : found->second;
}

}  // namespace paramd::emulation
