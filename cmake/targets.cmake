# The headers that src/ops writes, as if they were in src/.
set(HEADRACE_GENERATED ${PROJECT_BINARY_DIR}/generated)

# What every target of ours shares.
add_library(headrace_options INTERFACE)
target_include_directories(headrace_options INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>
  $<BUILD_INTERFACE:${HEADRACE_GENERATED}>)
target_link_libraries(headrace_options INTERFACE fmt::fmt)
set(warnings
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wshadow -Wno-missing-field-initializers>
  $<$<AND:$<BOOL:${HEADRACE_WERROR}>,$<COMPILE_LANGUAGE:CXX>>:-Werror>
  $<$<AND:$<BOOL:${HEADRACE_WERROR}>,$<COMPILE_LANGUAGE:CUDA>>:--Werror=all-warnings>)
target_compile_options(headrace_options INTERFACE "$<BUILD_INTERFACE:${warnings}>")

# headrace_precompile(TARGET) makes an empty library, whose precompiled header others with like flags reuse.
function(headrace_precompile target)
  file(CONFIGURE OUTPUT ${target}.cpp CONTENT "")
  add_library(${target} STATIC ${CMAKE_CURRENT_BINARY_DIR}/${target}.cpp)
  target_link_libraries(${target} PRIVATE headrace_options)
  target_precompile_headers(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:${PROJECT_SOURCE_DIR}/cmake/precompiled.h>)
endfunction()
headrace_precompile(headrace_precompiled)

# headrace_library(NAME SOURCES ... LINKS ...) makes the static library headrace_NAME.
function(headrace_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINKS" ${ARGN})
  add_library(headrace_${name} STATIC ${ARG_SOURCES})
  target_link_libraries(headrace_${name} PUBLIC headrace_options ${ARG_LINKS})
  target_precompile_headers(headrace_${name} REUSE_FROM headrace_precompiled)
  set_property(GLOBAL APPEND PROPERTY HEADRACE_LIBRARIES headrace_${name})
endfunction()
