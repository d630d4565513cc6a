paramd_library(kernels DIRECTORIES . cpu LINK PkgConfig::HWY Threads::Threads)
paramd_library(reference DIRECTORIES reference LINK paramd::kernels) # For tests and benchmarks.
# Without implicit fused multiply-adds, every CPU computes the same bits of an update.
foreach(library paramd_kernels paramd_reference)
  target_compile_options(${library} PRIVATE -ffp-contract=off -fno-math-errno)
endforeach()

if(PARAMD_HAS_CUDA)
  file(GLOB sources CONFIGURE_DEPENDS cuda/*.cu)
  add_library(paramd_cuda_kernels STATIC ${sources})
  add_library(paramd::cuda_kernels ALIAS paramd_cuda_kernels)
  set_source_files_properties(cuda/optimizer.cu PROPERTIES COMPILE_OPTIONS --fmad=false)
  # Its exponentials set its speed, and have no use for denormals.
  set_source_files_properties(cuda/cross_entropy.cu PROPERTIES COMPILE_OPTIONS --ftz=true)
  # The static runtime loads the driver on first use, so programs start on a machine without one.
  target_link_libraries(paramd_cuda_kernels PUBLIC paramd::kernels CUDA::cudart_static)
endif()
