# What the installed libraries link. find_package(paramd) runs this too. It sets
# PARAMD_LIBRARY_NEEDS to a name and a variable for each, as paramd_require takes them.
find_package(Threads)
find_package(absl QUIET)
find_package(Protobuf QUIET) # Module mode: Debian ships no config file.
find_package(nlohmann_json QUIET)
find_package(OpenSSL QUIET COMPONENTS Crypto)
find_package(CURL 7.87 QUIET) # Earlier ones cannot sign for S3.
find_package(pugixml QUIET)
find_package(PkgConfig QUIET)
if(PKG_CONFIG_FOUND)
  pkg_check_modules(GRPC QUIET IMPORTED_TARGET grpc++)
  pkg_check_modules(HWY QUIET IMPORTED_TARGET libhwy)
  pkg_check_modules(XXHASH QUIET IMPORTED_TARGET libxxhash)
endif()
set(PARAMD_LIBRARY_NEEDS
    threads Threads_FOUND
    Abseil absl_FOUND
    Protobuf Protobuf_FOUND
    nlohmann-json nlohmann_json_FOUND
    OpenSSL OpenSSL_FOUND
    libcurl CURL_FOUND
    pugixml pugixml_FOUND
    pkg-config PKG_CONFIG_FOUND
    gRPC GRPC_FOUND
    Highway HWY_FOUND
    xxHash XXHASH_FOUND)
