# Shared, so that a program and the NCCL that it loads see the same GPUs.
add_library(emulated_cuda SHARED counts.cc fibers.cc gpus.cc launch.cc memory.cc streams.cc
                                 virtual_memory.cc)
target_include_directories(emulated_cuda PUBLIC ${PROJECT_SOURCE_DIR})
target_include_directories(emulated_cuda BEFORE PUBLIC include)
target_include_directories(emulated_cuda SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(emulated_cuda PUBLIC Threads::Threads)
set_target_properties(emulated_cuda PROPERTIES CXX_VISIBILITY_PRESET default)

add_library(emulated_kernels STATIC kernels.cc training_kernels.cc)
target_compile_options(emulated_kernels PRIVATE -ffp-contract=off -Wno-unknown-pragmas)
target_link_libraries(emulated_kernels PUBLIC emulated_cuda paramd::kernels)

# What paramd::gpu is, on the emulation.
add_library(emulated_gpu STATIC $<TARGET_OBJECTS:paramd_cuda_objects>)
target_link_libraries(emulated_gpu PUBLIC paramd::core PRIVATE emulated_kernels)

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(NCCL_INCLUDE_DIR)
  add_library(emulated_nccl SHARED nccl.cc)
  target_include_directories(emulated_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(emulated_nccl PRIVATE emulated_cuda)
  set_target_properties(emulated_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2
                                                 CXX_VISIBILITY_PRESET default)
  # Loaded at the start, so that it is the libnccl.so.2 that paramd finds.
  target_link_libraries(emulated_gpu INTERFACE -Wl,--no-as-needed emulated_nccl -Wl,--as-needed)
else()
  message(STATUS "Without nccl.h: the nccl transport is built, but its tests are skipped")
endif()

paramd_emulated_program(paramd paramd_main emulated_gpu)

paramd_emulated_program(strictness_test emulated_kernels GTest::gtest_main)
target_sources(emulated_strictness_test PRIVATE strictness_test.cc)
paramd_add_test(emulation emulated_strictness_test)

# It moves too much for a sanitizer's speed.
if(NOT PARAMD_SANITIZE)
  paramd_emulated_program(counts_test paramd::client paramd::server test_harness emulated_gpu)
  target_sources(emulated_counts_test PRIVATE counts_test.cc numa_test.cc)
  add_dependencies(emulated_counts_test emulated_paramd)
  paramd_add_test(counts-emulated emulated_counts_test PARAMD_TEST_DEVICE=cuda:1)
endif()
