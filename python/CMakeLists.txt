# Leaves an importable package in <build>/python/headrace, and installs the same for a wheel.
find_package(Python 3.10 COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
if(NOT Python_FOUND)
  message(FATAL_ERROR "Python 3.10 or later and its headers are needed:\n  sudo apt-get install python3-dev")
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG QUIET)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "nanobind is missing:\n  ${Python_EXECUTABLE} -m pip install nanobind")
endif()

set(package ${CMAKE_CURRENT_BINARY_DIR}/headrace)

# STABLE_ABI takes effect from Python 3.12.
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS
  binding/arrays.cpp binding/bench.cpp binding/graph.cpp binding/job.cpp binding/llm.cpp binding/module.cpp
  binding/operators.cpp binding/options.cpp binding/program.cpp binding/service.cpp binding/trace.cpp)
target_link_libraries(_core PRIVATE headrace_options headrace_api headrace_bench)
target_compile_definitions(_core PRIVATE HEADRACE_VERSION="${PROJECT_VERSION}")
# Our copy of the CUDA runtime must not meet that of another extension, such as PyTorch's.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
# An environment's libstdc++ may also be older than the compiler's.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libstdc++.a
  OUTPUT_VARIABLE static_libstdcxx OUTPUT_STRIP_TRAILING_WHITESPACE)
if(IS_ABSOLUTE "${static_libstdcxx}")
  target_link_options(_core PRIVATE -static-libstdc++)
endif()
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
headrace_make_portable(_core DESTINATION headrace COMPONENT python)

# Copies rather than links, so that the folder can be moved to another machine.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
  headrace/*.py headrace/*.pyi headrace/py.typed)
foreach(source ${sources})
  add_custom_command(OUTPUT ${CMAKE_CURRENT_BINARY_DIR}/${source} DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/${source}
    COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${CMAKE_CURRENT_BINARY_DIR}/${source}
    COMMENT "Copying ${source}" VERBATIM)
endforeach()
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_BINARY_DIR}/)
add_custom_target(headrace_python ALL DEPENDS _core ${sources})
