# Sets PARAMD_HAS_CUDA. The toolkit is looked for as CMake always does: at CUDAToolkit_ROOT, by the
# nvcc on PATH, then at /usr/local/cuda.
set(PARAMD_HAS_CUDA OFF)
if(PARAMD_CUDA)
  find_package(CUDAToolkit 12.5 QUIET)
endif()
if(NOT PARAMD_CUDA OR NOT CUDAToolkit_FOUND)
  message(STATUS "Without a CUDA toolkit (12.5 or later): no GPU support, and no GPU tests")
  return()
endif()

set(PARAMD_HAS_CUDA ON)
set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
# Newer GPUs compile sm_90's PTX when they first run it.
set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "The GPUs to compile for")
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY None) # paramd::cuda_kernels names it.
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
message(STATUS "With CUDA ${CUDAToolkit_VERSION}, for ${CMAKE_CUDA_ARCHITECTURES}")
