# The shared library, and what `cmake --install` and CPack make of it. No file names the prefix, so
# an install can be moved.

include(CMakePackageConfigHelpers)

add_library(anybit_shared SHARED $<TARGET_OBJECTS:anybit>)
target_link_libraries(anybit_shared PRIVATE anybit_dependencies)
target_compile_features(anybit_shared INTERFACE cxx_std_20)
target_include_directories(anybit_shared INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# Before 1.0, each minor version has its own C++ ABI.
set(abi ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
set_target_properties(anybit_shared PROPERTIES
  OUTPUT_NAME anybit EXPORT_NAME anybit VERSION ${PROJECT_VERSION} SOVERSION ${abi}
  LINKER_LANGUAGE CXX LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_LIBDIR})
if(NOT APPLE)
  set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)
  set_target_properties(anybit_shared PROPERTIES LINK_DEPENDS ${exports})
  # Its idle threads outlive a dlclose, so it is never unloaded.
  target_link_options(anybit_shared PRIVATE
    LINKER:--version-script=${exports},-Bsymbolic-functions,-z,nodelete)
endif()

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/anybit)
install(TARGETS anybit_shared EXPORT anybit LIBRARY COMPONENT library NAMELINK_COMPONENT development)
install(TARGETS anybit-check COMPONENT tools)
install(DIRECTORY include/ TYPE INCLUDE COMPONENT headers)
install(FILES LICENSE TYPE DOC COMPONENT library)
install(EXPORT anybit FILE anybitConfig.cmake NAMESPACE anybit:: DESTINATION ${config_dir}
        COMPONENT development)
write_basic_package_version_file(anybitConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/anybitConfigVersion.cmake DESTINATION ${config_dir}
        COMPONENT development)

file(RELATIVE_PATH pkgconfig_to_prefix /${CMAKE_INSTALL_LIBDIR}/pkgconfig /)
configure_file(${CMAKE_CURRENT_LIST_DIR}/anybit.pc.in anybit.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/anybit.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig
        COMPONENT development)

# One package, without the plug-ins, which depend on the SDKs of the machine that built them.
set(CPACK_GENERATOR DEB RPM)
set(CPACK_COMPONENTS_ALL library development headers tools)
set(CPACK_COMPONENTS_GROUPING ALL_COMPONENTS_IN_ONE)
set(CPACK_PACKAGE_CONTACT "anybit maintainers")
set(CPACK_PACKAGE_DESCRIPTION "Low-bit kernels and a language model runner, for C++ and C.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
if(EXISTS /etc/debian_version)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
endif()
set(CPACK_RPM_COMPONENT_INSTALL ON)
set(CPACK_RPM_FILE_NAME RPM-DEFAULT)
set(CPACK_RPM_PACKAGE_LICENSE MIT)
include(CPack)
