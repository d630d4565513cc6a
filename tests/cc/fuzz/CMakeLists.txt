add_custom_command(
  OUTPUT inputs.pb.cc inputs.pb.h
  COMMAND protobuf::protoc -I${CMAKE_CURRENT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/proto --cpp_out=.
          ${CMAKE_CURRENT_SOURCE_DIR}/inputs.proto
  DEPENDS inputs.proto paramd::proto)

# The fuzzers' own code. Only `make fuzz` links it, but a plain build compiles it, so it cannot rot.
add_library(fuzz_support OBJECT fuzzer.cc mutator.cc sandbox.cc inputs.pb.cc)
target_include_directories(fuzz_support SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
set(fuzzers coordinator manifest safetensors shard)
foreach(name ${fuzzers})
  add_library(${name}_fuzzer_main OBJECT ${name}_fuzzer.cc)
  target_link_libraries(${name}_fuzzer_main PUBLIC fuzz_support)
endforeach()

if(NOT PARAMD_SANITIZE MATCHES fuzzer)
  target_link_libraries(fuzz_support PUBLIC wired)
  return()
endif()

# What the fuzzers reach. The project's own libraries would add the training kernels, the client
# halves of the transports and all that serves gRPC, and take far longer to build.
set(patterns kernels/optimizer.cc kernels/cpu/copy.cc kernels/cpu/optimizer.cc
    kernels/cpu/thread_pool.cc core/*.cc core/snapshot/*.cc transport/*.cc transport/*/*.cc
    core/s3/*.cc server/log*.cc server/snapshot/*.cc server/coordinator/*.cc server/shard/*.cc
    tests/cc/wired/*.cc)
list(TRANSFORM patterns PREPEND ${PROJECT_SOURCE_DIR}/)
file(GLOB sources CONFIGURE_DEPENDS ${patterns})
list(FILTER sources EXCLUDE REGEX
     "transport/security/|(addresses|bearer|catalog|channel|checkpoint|dialer|link|pipe|service|successor)\\.cc$")
add_library(fuzzed STATIC ${sources})
target_include_directories(fuzzed PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_definitions(fuzzed PUBLIC PARAMD_VERSION="${PROJECT_VERSION}"
                           PRIVATE HWY_COMPILE_ONLY_STATIC)
paramd_compile_by_folder(fuzzed)
option(PARAMD_FUZZ_OPTIMIZE "Build the fuzzers slowly, to run fast" OFF)
if(NOT PARAMD_FUZZ_OPTIMIZE)
  target_compile_options(fuzzed PUBLIC -O0)
endif()
# Clang finds deprecations inside libstdc++ 12 itself.
target_compile_options(fuzzed PUBLIC -Wno-deprecated-declarations)
target_link_libraries(fuzzed PUBLIC paramd::proto absl::flat_hash_map absl::flat_hash_set
                      absl::statusor absl::str_format absl::time PkgConfig::GRPC
                      PkgConfig::HWY PkgConfig::XXHASH CURL::libcurl OpenSSL::Crypto
                      pugixml::pugixml)
target_link_libraries(fuzz_support PUBLIC fuzzed)

list(TRANSFORM fuzzers APPEND _fuzzer)
foreach(fuzzer ${fuzzers})
  add_executable(${fuzzer})
  target_link_libraries(${fuzzer} PRIVATE ${fuzzer}_main fuzz_support)
  target_link_options(${fuzzer} PRIVATE -fsanitize=fuzzer
                      LINKER:--wrap=open,--wrap=lstat,--wrap=mkdir,--wrap=rename) # See sandbox.cc.
endforeach()
add_custom_target(fuzzers DEPENDS ${fuzzers})
