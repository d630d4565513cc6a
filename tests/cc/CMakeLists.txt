find_package(GTest QUIET)
paramd_require(GoogleTest GTest_FOUND)

add_custom_target(test_programs) # All that CTest runs.

# paramd_add_test(name program [environment...])
function(paramd_add_test name program)
  add_test(NAME ${name} COMMAND ${program} --gtest_brief=1)
  add_dependencies(test_programs ${program})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77 ENVIRONMENT "${ARGN}")
endfunction()

# paramd_emulated_program(name libraries...)
# Defines emulated_<name>, which is built as bin/emulated/<name>.
function(paramd_emulated_program name)
  add_executable(emulated_${name})
  target_link_libraries(emulated_${name} PRIVATE ${ARGN})
  set_target_properties(emulated_${name} PROPERTIES OUTPUT_NAME ${name}
                        RUNTIME_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/emulated)
endfunction()

# paramd_suite(name libraries...)
# Defines <name>_suite from the files <name>/*_test.cc.
function(paramd_suite name)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*_test.cc)
  add_library(${name}_suite OBJECT ${sources})
  target_link_libraries(${name}_suite PUBLIC ${ARGN} GTest::gmock)
  paramd_compile_by_folder(${name}_suite)
endfunction()

# A suite that needs only the host.
function(paramd_host_test name)
  paramd_suite(${name} ${ARGN})
  add_executable(${name}_test)
  target_link_libraries(${name}_test PRIVATE ${name}_suite GTest::gtest_main)
  paramd_add_test(${name} ${name}_test)
endfunction()

# A suite that runs on the host, on the emulated GPU, and on a real one if there is any.
function(paramd_device_test name)
  paramd_suite(${name} ${ARGN})
  add_executable(${name}_test)
  target_link_libraries(${name}_test PRIVATE ${name}_suite test_harness paramd::gpu)
  paramd_add_test(${name} ${name}_test)
  if(PARAMD_HAS_CUDA)
    paramd_add_test(${name}-gpu ${name}_test PARAMD_TEST_DEVICE=cuda:0)
    paramd_emulated_program(${name}_test ${name}_suite test_harness emulated_gpu)
    paramd_add_test(${name}-emulated emulated_${name}_test PARAMD_TEST_DEVICE=cuda:1)
  endif()
endfunction()

add_library(test_harness OBJECT child.cc device.cc)
target_link_libraries(test_harness PUBLIC paramd::core GTest::gtest)
paramd_compile_by_folder(test_harness)

paramd_host_test(kernels paramd::reference)
target_sources(kernels_test PRIVATE kernels/cpu_backend.cc kernels/cpu_copy.cc
                                    kernels/cpu_threading.cc)
paramd_host_test(core paramd::core)
paramd_host_test(snapshot paramd::server)
paramd_host_test(server paramd::server)
paramd_host_test(display paramd::display)
add_subdirectory(simulation)
paramd_device_test(device paramd::core)
paramd_device_test(transport paramd::transport)
paramd_device_test(client paramd::client paramd::server)

add_library(bare_shard_main OBJECT transport/bare_shard.cc)
target_link_libraries(bare_shard_main PUBLIC paramd::server)
add_executable(bare_shard)
target_link_libraries(bare_shard PRIVATE bare_shard_main paramd::gpu)
add_dependencies(transport_test bare_shard)
add_dependencies(client_test paramd)
add_custom_target(kernel_tests)
add_dependencies(kernel_tests kernels_test)
add_subdirectory(wired)
add_subdirectory(power_loss)
if(NOT PARAMD_SANITIZE OR PARAMD_SANITIZE MATCHES fuzzer)
  add_subdirectory(fuzz)
endif()
add_subdirectory(format)

# For the Python tests.
foreach(preloaded faulty_disk kill_switch)
  add_library(${preloaded} MODULE ${preloaded}.cc)
  set_target_properties(${preloaded} PROPERTIES
                        LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endforeach()

if(PARAMD_HAS_CUDA)
  add_subdirectory(emulation)
  paramd_emulated_program(bare_shard bare_shard_main emulated_gpu)
  add_dependencies(emulated_transport_test emulated_bare_shard)
  add_dependencies(emulated_client_test emulated_paramd)

  add_library(cuda_backend OBJECT kernels/cuda_backend.cc)
  target_include_directories(cuda_backend SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(cuda_backend PUBLIC paramd::kernels GTest::gtest)
  add_executable(cuda_kernels_test)
  target_link_libraries(cuda_kernels_test PRIVATE kernels_suite cuda_backend paramd::cuda_kernels)
  paramd_add_test(kernels-gpu cuda_kernels_test)
  paramd_emulated_program(cuda_kernels_test kernels_suite cuda_backend emulated_kernels)
  paramd_add_test(kernels-emulated emulated_cuda_kernels_test)
  add_dependencies(kernel_tests emulated_cuda_kernels_test emulated_strictness_test)
endif()
