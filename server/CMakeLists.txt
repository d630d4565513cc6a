paramd_library(snapshot DIRECTORIES snapshot LINK paramd::core)
paramd_library(server DIRECTORIES . coordinator shard rpc
  LINK paramd::snapshot paramd::transport paramd::service spdlog::spdlog ${ROCKSDB_LIBRARY}
       ${GRPC_REFLECTION_LIBRARY})

add_executable(paramd main.cc)
target_link_libraries(paramd PRIVATE paramd::server CLI11::CLI11)
