paramd_library(snapshot DIRECTORIES snapshot LINK paramd::core)
paramd_library(server DIRECTORIES . coordinator shard rpc
  LINK paramd::snapshot paramd::transport paramd::service spdlog::spdlog ${ROCKSDB_LIBRARY}
       ${GRPC_REFLECTION_LIBRARY})

add_executable(paramd main.cc)
target_link_libraries(paramd PRIVATE paramd::server CLI11::CLI11)
# No code refers to the descriptor of a file that has only services, but reflection needs it.
set_target_properties(paramd PROPERTIES LINK_LIBRARY_OVERRIDE_paramd_proto WHOLE_ARCHIVE)
