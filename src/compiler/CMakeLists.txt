set(folders isa check graph ops compiler)
list(TRANSFORM folders REPLACE "(.+)" "${PROJECT_SOURCE_DIR}/src/\\1/*.cpp;${PROJECT_SOURCE_DIR}/src/\\1/*.h")
file(GLOB_RECURSE deciders CONFIGURE_DEPENDS ${folders})
add_custom_command(OUTPUT fingerprint.cpp DEPENDS ${deciders} VERBATIM
  COMMAND ${CMAKE_COMMAND} "-DSOURCES=${deciders}" -P ${PROJECT_SOURCE_DIR}/cmake/fingerprint.cmake)

headrace_library(compiler
  SOURCES arrange.cpp bind.cpp cache.cpp claim.cpp compile.cpp costs.cpp costs_built_in.cpp dump.cpp encode.cpp estimate.cpp
          events.cpp explain.cpp fingerprint.cpp flows.cpp fuse.cpp hoist.cpp jobs.cpp lower.cpp
          multicast.cpp needs.cpp overlay.cpp place.cpp prune.cpp refine.cpp rewrite.cpp roll.cpp schedule.cpp
          slots.cpp tile.cpp timetable.cpp waves.cpp wishes.cpp
  LINKS headrace_check headrace_graph)
