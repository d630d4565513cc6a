# What find_package(paramd) runs. docs/cpp.md describes the targets.
include(${CMAKE_CURRENT_LIST_DIR}/LibraryDependencies.cmake)
while(PARAMD_LIBRARY_NEEDS)
  list(POP_FRONT PARAMD_LIBRARY_NEEDS paramd_needed paramd_has_it)
  if(NOT ${paramd_has_it})
    set(paramd_FOUND FALSE)
    set(paramd_NOT_FOUND_MESSAGE "paramd needs ${paramd_needed}, which was not found")
    return()
  endif()
endwhile()
find_package(CUDAToolkit QUIET) # Only paramd::gpu and paramd::cuda_kernels may need it.
include(${CMAKE_CURRENT_LIST_DIR}/paramdTargets.cmake)
