paramd_library(transport DIRECTORIES . grpc shm cuda_ipc nccl
  LINK paramd::core PkgConfig::GRPC ${CMAKE_DL_LIBS})
