# Most of the compiler's time goes to the headers of gRPC, Protobuf and GoogleTest, so each folder of
# a target is compiled as one unit. The other files of a folder therefore see a file's private names.
function(paramd_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # Such a unit names its files in full, which would keep checkouts from sharing the cache.
  target_compile_options(${target} PRIVATE -ffile-prefix-map=${PROJECT_SOURCE_DIR}/=)
  # GCC mistakes a coroutine in an included file for one in a header.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    if(NOT folder STREQUAL cpu) # Highway's sources include themselves.
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
    endif()
  endforeach()
endfunction()

# paramd_library(name DIRECTORIES dirs... [EXCEPT files...] LINK libraries...)
# Defines paramd::<name> from the sources in the given directories.
function(paramd_library name)
  cmake_parse_arguments(ARG "" "" "DIRECTORIES;EXCEPT;LINK" ${ARGN})
  list(TRANSFORM ARG_DIRECTORIES APPEND /*.cc)
  file(GLOB sources CONFIGURE_DEPENDS ${ARG_DIRECTORIES})
  foreach(file main.cc ${ARG_EXCEPT})
    list(FILTER sources EXCLUDE REGEX "/${file}$")
  endforeach()
  add_library(paramd_${name} STATIC ${sources})
  add_library(paramd::${name} ALIAS paramd_${name})
  target_include_directories(paramd_${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_compile_definitions(paramd_${name} PUBLIC PARAMD_VERSION="${PROJECT_VERSION}")
  target_link_libraries(paramd_${name} PUBLIC ${ARG_LINK})
  paramd_compile_by_folder(paramd_${name})
endfunction()
