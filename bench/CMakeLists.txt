add_executable(optimizer_bench optimizer.cc)
target_link_libraries(optimizer_bench PRIVATE paramd::kernels CLI11::CLI11
                                              nlohmann_json::nlohmann_json)

add_executable(gather_bench gather.cc)
target_link_libraries(gather_bench PRIVATE paramd::client)
add_dependencies(gather_bench paramd)
