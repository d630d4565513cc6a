find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module)
paramd_require("Python 3.11 or later, with its headers" Python_FOUND)
execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

set(PARAMD_BUNDLE_PYTHON_INCLUDE "" CACHE PATH "The folder with Python 3.12's Python.h")
if(PARAMD_BUNDLE_PYTHON_INCLUDE)
  add_library(bundle_nanobind STATIC EXCLUDE_FROM_ALL ${NB_DIR}/src/nb_combined.cpp)
  target_compile_options(bundle_nanobind PRIVATE -fno-strict-aliasing -w)
  target_include_directories(bundle_nanobind SYSTEM PUBLIC ${PARAMD_BUNDLE_PYTHON_INCLUDE}
                             ${NB_DIR}/include ${NB_DIR}/ext/robin_map/include)
  set_target_properties(bundle_nanobind PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endif()

# An editable install finds the extensions among the sources.
set(extension_dir ${PROJECT_SOURCE_DIR}/python/paramd)
if(SKBUILD)
  set(extension_dir ${CMAKE_CURRENT_BINARY_DIR})
endif()

function(paramd_link_extension target name directory)
  target_link_libraries(${target} PRIVATE ${ARGN})
  # So that its CUDA runtime and torch's stay apart.
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${directory})
endfunction()

# paramd_extension(name SOURCES files... LINK libraries...)
# Also defines bundle<name>, for the GPU bundle's Python, of which only the headers are needed.
function(paramd_extension name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINK" ${ARGN})
  nanobind_add_module(${name} NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${ARG_SOURCES})
  paramd_link_extension(${name} ${name} ${extension_dir} ${ARG_LINK})
  paramd_compile_by_folder(${name})
  if(PARAMD_BUNDLE_PYTHON_INCLUDE)
    add_library(bundle${name} MODULE EXCLUDE_FROM_ALL ${ARG_SOURCES})
    set_target_properties(bundle${name} PROPERTIES PREFIX "" SUFFIX .cpython-312-x86_64-linux-gnu.so
                                                   EXPORT_COMPILE_COMMANDS OFF)
    paramd_link_extension(bundle${name} ${name} ${PROJECT_BINARY_DIR}/bundle bundle_nanobind ${ARG_LINK})
    paramd_compile_by_folder(bundle${name})
  endif()
endfunction()

file(GLOB sources CONFIGURE_DEPENDS *.cc)
paramd_extension(_native SOURCES ${sources} LINK paramd::client paramd::gpu CLI11::CLI11)

find_package(OpenMP REQUIRED COMPONENTS CXX)
paramd_extension(_kernels SOURCES kernels/module.cc kernels/launcher.cc kernels/outputs.cc
                 LINK paramd::base OpenMP::OpenMP_CXX $<TARGET_NAME_IF_EXISTS:paramd_cuda_kernels>)
if(PARAMD_HAS_CUDA)
  set_source_files_properties(kernels/launcher.cc PROPERTIES COMPILE_DEFINITIONS PARAMD_HAS_CUDA)
endif()

if(PARAMD_TESTS AND PARAMD_HAS_CUDA)
  nanobind_add_module(emulated_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS)
  target_sources(emulated_native PRIVATE $<TARGET_OBJECTS:_native>)
  paramd_link_extension(emulated_native _native ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/emulated
                        paramd::client emulated_gpu)
endif()
