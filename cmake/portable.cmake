# Debian ships fmt and Highway only as shared libraries, and all our others are linked statically. So a
# copy of each goes beside every binary, which then runs on a host that has neither.

# headrace_make_portable(TARGET DESTINATION FOLDER COMPONENT NAME) sees to that, built and installed.
function(headrace_make_portable target)
  cmake_parse_arguments(ARG "" "DESTINATION;COMPONENT" "" ${ARGN})
  set(where DESTINATION ${ARG_DESTINATION} COMPONENT ${ARG_COMPONENT} EXCLUDE_FROM_ALL)
  install(TARGETS ${target} ${where})
  set_target_properties(${target} PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)
  # An RPATH, since a RUNPATH would hide the one of the program that loads a module. That is how conda's Python
  # names its own libstdc++. A process has one libstdc++, and conda's packages fail on the system's older one.
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
  foreach(name fmt hwy)
    get_target_property(type ${name}::${name} TYPE)
    if(NOT type STREQUAL SHARED_LIBRARY)
      continue()
    endif()
    get_target_property(file ${name}::${name} LOCATION)
    file(REAL_PATH ${file} file)
    set(soname $<TARGET_SONAME_FILE_NAME:${name}::${name}>)
    add_custom_command(TARGET ${target} POST_BUILD VERBATIM
      COMMAND ${CMAKE_COMMAND} -E copy_if_different ${file} $<TARGET_FILE_DIR:${target}>/${soname})
    install(FILES ${file} RENAME ${soname} ${where})
    install(FILES /usr/share/doc/lib${name}-dev/copyright RENAME lib${name}.copyright ${where} OPTIONAL)
  endforeach()
endfunction()
