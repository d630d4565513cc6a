paramd_library(snapshot DIRECTORIES snapshot LINK paramd::core)
