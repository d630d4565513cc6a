#include "tests/cc/emulation/gpus.h"

#include <cuda.h>
#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <string_view>

#include "tests/cc/emulation/virtual_memory.h"

namespace paramd::emulation {
namespace {

thread_local int current_gpu = -1;  // No context yet.

const char* ExclusiveFolder() { return std::getenv("EMULATED_GPU_EXCLUSIVE"); }

// A process keeps its lock until it ends, and may take it again. So the file stays open.
bool MayUse(int gpu) {
  if (ExclusiveFolder() == nullptr) return true;
  static const int kFile =
      open((ExclusiveFolder() + std::string("/gpus")).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  struct flock lock{.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = gpu, .l_len = 1};
  return fcntl(kFile, F_SETLK, &lock) == 0;
}

CUresult GetCurrentContext(CUcontext* context) {
  *context = current_gpu < 0 ? nullptr : reinterpret_cast<CUcontext>(&current_gpu);
  return CUDA_SUCCESS;
}

CUresult GetErrorString(CUresult error, const char** text) {
  *text = "invalid argument";
  if (error == CUDA_ERROR_OUT_OF_MEMORY) *text = "out of memory";
  if (error == CUDA_ERROR_INVALID_DEVICE) *text = "invalid device ordinal";
  if (error == CUDA_ERROR_NOT_SUPPORTED) *text = "operation not supported";
  return CUDA_SUCCESS;
}

}  // namespace

int CurrentGpu() { return current_gpu < 0 ? 0 : current_gpu; }

cudaError_t WaitResult() {
  const char* const fault = std::getenv("EMULATED_GPU_FAULT");
  return fault != nullptr && access(fault, F_OK) == 0 ? cudaErrorIllegalAddress : cudaSuccess;
}

void Die(const std::string& misuse) {
  std::cerr << "emulated GPU: " + misuse + "\n";
  std::abort();
}

}  // namespace paramd::emulation

namespace emulation = paramd::emulation;

// NOLINTBEGIN(readability-*): the names are CUDA's.
cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  const std::string_view name = symbol;
  *function = emulation::FindMemoryFunction(name);
  if (name == "cuCtxGetCurrent") *function = reinterpret_cast<void*>(&emulation::GetCurrentContext);
  if (name == "cuGetErrorString") *function = reinterpret_cast<void*>(&emulation::GetErrorString);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = emulation::kGpuCount;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* gpu) {
  *gpu = emulation::CurrentGpu();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
  if (gpu < 0 || gpu >= emulation::kGpuCount) return cudaErrorInvalidDevice;
  if (!emulation::MayUse(gpu)) return cudaErrorDevicesUnavailable;
  emulation::current_gpu = gpu;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      *value = 9;
      return cudaSuccess;
    case cudaDevAttrComputeMode:
      *value = emulation::ExclusiveFolder() == nullptr ? cudaComputeModeDefault
                                                       : cudaComputeModeExclusiveProcess;
      return cudaSuccess;
    case cudaDevAttrHostNumaId:
      *value = 0;
      return cudaSuccess;
    case cudaDevAttrL2CacheSize:
      *value = 1 << 20;
      return cudaSuccess;
    case cudaDevAttrMultiProcessorCount:
    case cudaDevAttrCanUseHostPointerForRegisteredMem:
      *value = 1;
      return cudaSuccess;
    default:
      return cudaErrorNotSupported;
  }
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorIllegalAddress:
      return "an illegal memory access was encountered";
    case cudaErrorInvalidResourceHandle:
      return "invalid resource handle";
    default:
      return "invalid argument";
  }
}
// NOLINTEND(readability-*)
