find_package(GTest REQUIRED)

paramd_test(kernels paramd::kernels)
paramd_test(core paramd::core)
paramd_test(snapshot paramd::snapshot)
