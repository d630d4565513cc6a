paramd_library(kernels DIRECTORIES . reference cpu LINK PkgConfig::HWY Threads::Threads)
# Without fused multiply-adds every CPU computes the same bits. Memory is the limit anyway.
target_compile_options(paramd_kernels PRIVATE -ffp-contract=off -fno-math-errno)
