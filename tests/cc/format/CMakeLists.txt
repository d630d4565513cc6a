add_executable(format_test format_test.cc)
target_link_libraries(format_test PRIVATE paramd::client paramd::server paramd::gpu test_harness
                                          GTest::gmock)
target_compile_definitions(format_test PRIVATE PARAMD_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
paramd_add_test(format format_test)
