paramd_library(kernels DIRECTORIES . reference cpu LINK PkgConfig::HWY Threads::Threads)
