add_library(wired STATIC cluster.cc trainer.cc)
target_link_libraries(wired PUBLIC paramd::server)
paramd_compile_by_folder(wired)
