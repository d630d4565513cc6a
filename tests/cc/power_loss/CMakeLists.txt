# A program of its own, since system_calls.cc stands in front of the C library for all of it.
add_executable(power_loss_test disk_history.cc power_loss_test.cc recorder.cc image_checker.cc
                               system_calls.cc)
target_link_libraries(power_loss_test PRIVATE wired GTest::gmock GTest::gtest_main ${CMAKE_DL_LIBS})
paramd_compile_by_folder(power_loss_test)
paramd_add_test(power_loss power_loss_test)
