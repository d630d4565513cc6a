paramd_library(kernels DIRECTORIES . reference cpu LINK PkgConfig::HWY Threads::Threads)
# Without fused multiply-adds every CPU computes the same bits. Memory is the limit anyway.
target_compile_options(paramd_kernels PRIVATE -ffp-contract=off -fno-math-errno)

if(PARAMD_HAS_CUDA)
  add_library(paramd_cuda_kernels STATIC cuda/optimizer.cu)
  add_library(paramd::cuda_kernels ALIAS paramd_cuda_kernels)
  target_compile_options(paramd_cuda_kernels PRIVATE --fmad=false)
  # The static runtime loads the driver on first use, so programs start on a machine without one.
  target_link_libraries(paramd_cuda_kernels PUBLIC paramd::kernels CUDA::cudart_static)
endif()
