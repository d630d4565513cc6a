# A wheel gets the programs and the extensions. `cmake --install` gives the programs, and the
# libraries for find_package(paramd).
if(SKBUILD)
  install(TARGETS paramd paramctl DESTINATION ${SKBUILD_SCRIPTS_DIR})
  install(TARGETS _native _kernels DESTINATION paramd)
  return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(header_dir ${CMAKE_INSTALL_INCLUDEDIR}/paramd)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/paramd)

install(TARGETS paramd paramctl)
foreach(name proto service kernels cuda_kernels base core gpu transport client)
  if(TARGET paramd_${name})
    set_target_properties(paramd_${name} PROPERTIES EXPORT_NAME ${name})
    target_compile_features(paramd_${name} INTERFACE $<INSTALL_INTERFACE:cxx_std_20>)
    install(TARGETS paramd_${name} EXPORT paramdTargets INCLUDES DESTINATION ${header_dir})
  endif()
endforeach()
install(DIRECTORY client core kernels transport ${PROJECT_BINARY_DIR}/proto/paramd
        DESTINATION ${header_dir} FILES_MATCHING PATTERN *.h)

install(EXPORT paramdTargets NAMESPACE paramd:: DESTINATION ${package_dir})
write_basic_package_version_file(paramdConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/paramdConfig.cmake cmake/LibraryDependencies.cmake
              ${PROJECT_BINARY_DIR}/paramdConfigVersion.cmake
        DESTINATION ${package_dir})
