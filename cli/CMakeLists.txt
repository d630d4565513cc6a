# Formatting and layout, which need no terminal.
paramd_library(display DIRECTORIES display LINK paramd::client absl::time)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(paramctl ${sources})
target_link_libraries(paramctl PRIVATE paramd::display PkgConfig::NCURSES CLI11::CLI11)
paramd_compile_by_folder(paramctl)
# The macros of curses, such as OK, would break the files after it.
set_source_files_properties(screen.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
