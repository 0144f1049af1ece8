# Debian ships Highway only as a shared library, and it is the one library of ours that is not linked
# statically. So a copy goes beside each binary, which then runs on a host that has none.
get_target_property(HEADRACE_HWY_TYPE hwy::hwy TYPE)
get_target_property(HEADRACE_HWY_FILE hwy::hwy LOCATION)
file(REAL_PATH ${HEADRACE_HWY_FILE} HEADRACE_HWY_FILE)

# headrace_make_portable(TARGET DESTINATION FOLDER COMPONENT NAME) sees to that, built and installed.
function(headrace_make_portable target)
  cmake_parse_arguments(ARG "" "DESTINATION;COMPONENT" "" ${ARGN})
  set(where DESTINATION ${ARG_DESTINATION} COMPONENT ${ARG_COMPONENT})
  install(TARGETS ${target} ${where})
  if(NOT HEADRACE_HWY_TYPE STREQUAL SHARED_LIBRARY)
    return()
  endif()
  set(soname $<TARGET_SONAME_FILE_NAME:hwy::hwy>)
  set_target_properties(${target} PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)
  add_custom_command(TARGET ${target} POST_BUILD VERBATIM
    COMMAND ${CMAKE_COMMAND} -E copy_if_different ${HEADRACE_HWY_FILE} $<TARGET_FILE_DIR:${target}>/${soname})
  install(FILES ${HEADRACE_HWY_FILE} RENAME ${soname} ${where})
  install(FILES /usr/share/doc/libhwy-dev/copyright RENAME libhwy.copyright ${where} OPTIONAL)
endfunction()
