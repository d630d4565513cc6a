add_library(wired STATIC cluster.cc trainer.cc)
target_link_libraries(wired PUBLIC paramd::server)
