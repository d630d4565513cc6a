paramd_library(transport DIRECTORIES . grpc shm LINK paramd::core PkgConfig::GRPC)
