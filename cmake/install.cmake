# The package that find_package(headrace) finds. It is what a plain `cmake --install` installs; the Python
# module and the test programs are components that must be asked for.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/headrace)

get_property(libraries GLOBAL PROPERTY HEADRACE_LIBRARIES)
list(REMOVE_ITEM libraries headrace_bench)
set_target_properties(headrace_internal PROPERTIES EXPORT_NAME internal)
install(TARGETS headrace headrace_internal headrace_options ${libraries} EXPORT headrace)
install(EXPORT headrace NAMESPACE headrace:: FILE headrace-targets.cmake DESTINATION ${package_folder})

install(DIRECTORY include/ TYPE INCLUDE)
install(DIRECTORY src/ ${HEADRACE_GENERATED}/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/headrace/internal
  FILES_MATCHING PATTERN *.h PATTERN *.cuh)

configure_package_config_file(cmake/headrace-config.cmake.in headrace-config.cmake
  INSTALL_DESTINATION ${package_folder} PATH_VARS CMAKE_INSTALL_INCLUDEDIR)
write_basic_package_version_file(headrace-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/headrace-config.cmake ${PROJECT_BINARY_DIR}/headrace-config-version.cmake
  DESTINATION ${package_folder})
install(FILES cmake/operators.cmake cmake/async.cmake DESTINATION ${package_folder} OPTIONAL)
