add_executable(optimizer_bench optimizer.cc)
target_link_libraries(optimizer_bench PRIVATE paramd::kernels CLI11::CLI11
                                              nlohmann_json::nlohmann_json)
