paramd_library(server DIRECTORIES . coordinator keeper monitoring rpc security shard snapshot EXCEPT flags.cc
  LINK paramd::transport ${ROCKSDB_LIBRARY}
       ${GRPC_REFLECTION_LIBRARY} absl::time prometheus-cpp::core PkgConfig::MICROHTTPD)

add_library(paramd_main OBJECT flags.cc main.cc)
target_link_libraries(paramd_main PUBLIC paramd::server CLI11::CLI11)
add_executable(paramd)
target_link_libraries(paramd PRIVATE paramd_main paramd::gpu)
# No code refers to the descriptor of a file that has only services, but reflection needs it.
set_target_properties(paramd PROPERTIES LINK_LIBRARY_OVERRIDE_paramd_proto WHOLE_ARCHIVE)
