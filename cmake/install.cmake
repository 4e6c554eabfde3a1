# The C++ package, for find_package(sidelong). The wheel leaves this component out.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/sidelong)

install(TARGETS sidelong EXPORT sidelong-targets ARCHIVE COMPONENT cpp INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/sidelong TYPE INCLUDE COMPONENT cpp)
install(EXPORT sidelong-targets NAMESPACE sidelong:: DESTINATION ${package_folder} COMPONENT cpp)

configure_file(cmake/sidelong-config.cmake.in sidelong-config.cmake @ONLY)
write_basic_package_version_file(sidelong-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/sidelong-config.cmake ${PROJECT_BINARY_DIR}/sidelong-config-version.cmake
        DESTINATION ${package_folder} COMPONENT cpp)
