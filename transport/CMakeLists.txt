paramd_library(transport DIRECTORIES . security grpc local nccl
  LINK paramd::core paramd::service absl::synchronization OpenSSL::Crypto ${CMAKE_DL_LIBS})
