cmake_minimum_required(VERSION 3.25)
project(paramd VERSION 0.1.0 LANGUAGES CXX)

option(PARAMD_PYTHON "Build the Python extension" ON)
option(PARAMD_TESTS "Build the tests and the benchmarks" ON)
option(PARAMD_WERROR "Treat warnings as errors" OFF)
set(PARAMD_SANITIZE "" CACHE STRING "A value for -fsanitize=, such as address,undefined")

include(cmake/Settings.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

# In the order of their dependencies: each uses only those before it.
foreach(directory proto kernels core transport server client cli examples)
  add_subdirectory(${directory})
endforeach()
if(PARAMD_PYTHON)
  add_subdirectory(python/native)
endif()
if(PARAMD_TESTS)
  enable_testing()
  add_subdirectory(tests/cc)
  add_subdirectory(bench)
endif()
