paramd_library(transport DIRECTORIES . security grpc shm cuda_ipc nccl
  LINK paramd::core PkgConfig::GRPC absl::synchronization OpenSSL::Crypto ${CMAKE_DL_LIBS})
