file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(paramctl ${sources})
target_link_libraries(paramctl PRIVATE paramd::client absl::time CLI11::CLI11)
paramd_compile_by_folder(paramctl)
