find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

set(sources module.cc job_binding.cc tensors.cc torch_device.cc waiting.cc)

function(paramd_link_extension target gpu directory)
  target_link_libraries(${target} PRIVATE paramd::client ${gpu})
  # So that its CUDA runtime and torch's stay apart.
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${directory})
endfunction()

nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${sources})
paramd_link_extension(_native paramd::gpu ${PROJECT_SOURCE_DIR}/python/paramd)

if(PARAMD_TESTS AND PARAMD_HAS_CUDA)
  nanobind_add_module(emulated_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS)
  target_sources(emulated_native PRIVATE $<TARGET_OBJECTS:_native>)
  paramd_link_extension(emulated_native emulated_gpu ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/emulated)
endif()

# The same extension for the GPU bundle's Python, of which only the headers are needed.
set(PARAMD_BUNDLE_PYTHON_INCLUDE "" CACHE PATH "The folder with Python 3.12's Python.h")
if(PARAMD_BUNDLE_PYTHON_INCLUDE)
  add_library(bundle_native MODULE EXCLUDE_FROM_ALL ${sources} ${NB_DIR}/src/nb_combined.cpp)
  set_source_files_properties(${NB_DIR}/src/nb_combined.cpp PROPERTIES COMPILE_OPTIONS
                              "-fno-strict-aliasing;-w")
  target_include_directories(bundle_native SYSTEM PRIVATE ${PARAMD_BUNDLE_PYTHON_INCLUDE}
                             ${NB_DIR}/include ${NB_DIR}/ext/robin_map/include)
  set_target_properties(bundle_native PROPERTIES PREFIX "" SUFFIX .cpython-312-x86_64-linux-gnu.so
                                                 EXPORT_COMPILE_COMMANDS OFF)
  paramd_link_extension(bundle_native paramd::gpu ${PROJECT_BINARY_DIR}/bundle)
endif()
