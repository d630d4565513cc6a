# A wheel gets the programs and the extensions. `cmake --install` gives the programs, and the
# libraries for find_package(paramd). Its component `programs` leaves the libraries out.

# paramd_install_notices(destination targets...)
function(paramd_install_notices destination)
  if(NOT PARAMD_NOTICES)
    return()
  endif()
  list(TRANSFORM ARGN REPLACE .+ "[[$<TARGET_FILE:\\0>]]")
  list(JOIN ARGN " " files)
  set(folder ${PROJECT_BINARY_DIR}/notices)
  install(CODE "file(REMOVE_RECURSE [[${folder}]])
                execute_process(COMMAND [[${PROJECT_SOURCE_DIR}/deploy/notices.sh]] [[${folder}]]
                                ${files} COMMAND_ERROR_IS_FATAL ANY)" COMPONENT programs)
  install(DIRECTORY ${folder}/ DESTINATION ${destination} COMPONENT programs)

  # These are compiled in, and do not come from Debian.
  if(PARAMD_HAS_CUDA)
    install(FILES ${CUDAToolkit_BIN_DIR}/../EULA.txt DESTINATION ${destination} RENAME cuda-runtime
            COMPONENT programs OPTIONAL) # Not every toolkit has it.
  endif()
  if(SKBUILD)
    file(GLOB licence ${NB_DIR}-*.dist-info/licenses/LICENSE)
    install(FILES ${licence} DESTINATION ${destination} RENAME nanobind)
    # Its notice is at the top of this header.
    install(FILES ${NB_DIR}/ext/robin_map/include/tsl/robin_map.h DESTINATION ${destination})
  endif()
endfunction()

if(SKBUILD)
  install(TARGETS paramd paramctl DESTINATION ${SKBUILD_SCRIPTS_DIR})
  install(TARGETS _native _kernels DESTINATION paramd)
  paramd_install_notices(paramd/notices paramd paramctl _native _kernels)
  return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(header_dir ${CMAKE_INSTALL_INCLUDEDIR}/paramd)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/paramd)

install(TARGETS paramd paramctl COMPONENT programs)
paramd_install_notices(${CMAKE_INSTALL_DOCDIR}/notices paramd paramctl)
foreach(name proto service kernels cuda_kernels base core gpu transport client)
  if(TARGET paramd_${name})
    set_target_properties(paramd_${name} PROPERTIES EXPORT_NAME ${name})
    target_compile_features(paramd_${name} INTERFACE $<INSTALL_INTERFACE:cxx_std_20>)
    install(TARGETS paramd_${name} EXPORT paramdTargets INCLUDES DESTINATION ${header_dir})
  endif()
endforeach()

# paramd_install_headers(folder names...)
# These are the public interface, with all that it includes. The other headers may change freely.
function(paramd_install_headers folder)
  list(TRANSFORM ARGN REPLACE .+ ${folder}/\\0.h)
  install(FILES ${ARGN} DESTINATION ${header_dir}/${folder})
endfunction()
paramd_install_headers(client admin export job pace patience standing)
paramd_install_headers(core check device gpu host_device limits mapping spec status unique_fd view)
paramd_install_headers(kernels anywhere float_type optimizer training)
paramd_install_headers(kernels/cpu thread_pool threads training)
paramd_install_headers(kernels/cuda queue training)
paramd_install_headers(transport/security credentials tls)
install(DIRECTORY ${PROJECT_BINARY_DIR}/proto/paramd DESTINATION ${header_dir}
        FILES_MATCHING PATTERN *.pb.h PATTERN *.grpc.pb.h EXCLUDE)

install(EXPORT paramdTargets NAMESPACE paramd:: DESTINATION ${package_dir})
write_basic_package_version_file(paramdConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/paramdConfig.cmake cmake/LibraryDependencies.cmake
              ${PROJECT_BINARY_DIR}/paramdConfigVersion.cmake
        DESTINATION ${package_dir})
