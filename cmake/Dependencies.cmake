include(${CMAKE_CURRENT_LIST_DIR}/LibraryDependencies.cmake)

# For the programs and the build itself.
find_package(CLI11 QUIET)
find_package(prometheus-cpp QUIET)
if(PKG_CONFIG_FOUND)
  pkg_check_modules(MICROHTTPD QUIET IMPORTED_TARGET libmicrohttpd)
  pkg_check_modules(NCURSES QUIET IMPORTED_TARGET ncursesw)
endif()
find_library(GRPC_REFLECTION_LIBRARY grpc++_reflection)
find_library(ROCKSDB_LIBRARY rocksdb)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin)

paramd_require(${PARAMD_LIBRARY_NEEDS}
               CLI11 CLI11_FOUND
               prometheus-cpp prometheus-cpp_FOUND
               libmicrohttpd MICROHTTPD_FOUND
               ncursesw NCURSES_FOUND
               grpc++_reflection GRPC_REFLECTION_LIBRARY
               RocksDB ROCKSDB_LIBRARY
               protoc Protobuf_PROTOC_EXECUTABLE
               grpc_cpp_plugin GRPC_CPP_PLUGIN)
