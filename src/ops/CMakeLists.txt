# A folder is found by the names of its files, so a new one needs no line here.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*.cpp)
set(cpu_sources ${sources})
list(FILTER sources EXCLUDE REGEX "/cpu")
list(FILTER cpu_sources INCLUDE REGEX "/cpu")

# Writes the header ops/NAME, which includes the file of one name from every folder.
function(headrace_include_all name file)
  file(GLOB headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src */${file})
  list(TRANSFORM headers REPLACE "(.+)" "#include \"\\1\"\n")
  string(JOIN "" includes ${headers})
  file(CONFIGURE OUTPUT ${HEADRACE_GENERATED}/ops/${name} CONTENT "#pragma once\n\n${includes}")
endfunction()
headrace_include_all(declarations.h op.h)
headrace_include_all(all_handlers.cuh gpu.cuh)

headrace_library(ops SOURCES ${sources} LINKS headrace_check headrace_graph)
headrace_library(ops_cpu SOURCES list.cpp ${cpu_sources} LINKS headrace_formats headrace_ops hwy::hwy)

# The registry starts with the list, so the libraries refer to each other.
target_link_libraries(headrace_isa PRIVATE headrace_ops_cpu)
set_target_properties(headrace_isa PROPERTIES LINK_INTERFACE_MULTIPLICITY 3)

# On x86 this leaves AVX-512, AVX2 and the baseline. The handlers keep vectors in arrays, which rules out
# the targets whose vectors have no fixed size. Newer targets have lower bits than HWY_AVX3.
target_compile_definitions(headrace_ops_cpu PUBLIC
  "HWY_DISABLED_TARGETS=((HWY_AVX3-1)|HWY_SSE4|HWY_SSSE3|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")

# A product and a sum are fused only where the code says so, which keeps bits the same across compilers.
target_compile_options(headrace_ops_cpu PRIVATE -ffp-contract=off)

# Highway includes a handler's file once for each instruction set.
set_target_properties(headrace_ops_cpu PROPERTIES UNITY_BUILD OFF)
