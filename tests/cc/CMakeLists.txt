find_package(GTest REQUIRED)

paramd_test(kernels paramd::kernels)
paramd_test(core paramd::core)
paramd_test(snapshot paramd::snapshot)
paramd_test(transport paramd::server)
paramd_test(server paramd::server)
paramd_test(client paramd::client paramd::server)
