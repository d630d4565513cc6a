paramd_library(client DIRECTORIES . LINK paramd::transport)
