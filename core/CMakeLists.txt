# What needs none of the wire's messages. The kernels' Python extension links only this, since two
# extensions in one process cannot both register them.
set(base_sources check.cc mapping.cc recycler.cc status.cc text.cc view.cc)
add_library(paramd_base STATIC ${base_sources})
add_library(paramd::base ALIAS paramd_base)
target_link_libraries(paramd_base PUBLIC paramd::kernels absl::statusor absl::strings absl::str_format
                      PRIVATE protobuf::libprotobuf)
paramd_compile_by_folder(paramd_base)

paramd_library(core DIRECTORIES . s3 snapshot EXCEPT ${base_sources}
  LINK paramd::base paramd::proto absl::flat_hash_map absl::flat_hash_set absl::cleanup nlohmann_json::nlohmann_json
       PkgConfig::XXHASH absl::time CURL::libcurl OpenSSL::Crypto pugixml::pugixml)

# paramd::gpu defines OpenGpu. Only programs link it, so that tests can put an emulation below it.
if(PARAMD_HAS_CUDA)
  add_library(paramd_cuda_objects OBJECT cuda/context.cc cuda/gpu.cc cuda/lasting_memory.cc
                                         cuda/numa.cc cuda/stream.cc)
  target_link_libraries(paramd_cuda_objects PUBLIC paramd::core)
  target_include_directories(paramd_cuda_objects SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  paramd_compile_by_folder(paramd_cuda_objects)
  add_library(paramd_gpu STATIC $<TARGET_OBJECTS:paramd_cuda_objects>)
  target_link_libraries(paramd_gpu PRIVATE paramd::cuda_kernels)
  # Compiled only so that it cannot rot.
  add_library(paramd_gpu_absent OBJECT cuda/absent.cc)
  target_link_libraries(paramd_gpu_absent PRIVATE paramd::core)
else()
  add_library(paramd_gpu STATIC cuda/absent.cc)
endif()
add_library(paramd::gpu ALIAS paramd_gpu)
target_link_libraries(paramd_gpu PUBLIC paramd::core)
