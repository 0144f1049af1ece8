# headrace_add_operators(NAME HEADERS FILE... OPERATORS TYPE... [CPU_ONLY])
#
# Makes the module NAME.so, for load_operators() in C++ or Python. It has the operators' CPU handlers, and
# interpreter kernels with their GPU handlers, unless Headrace has no CUDA, HEADRACE_CUDA is OFF or CPU_ONLY is given.
# The target's property HEADRACE_DEVICES says which: `cpu`, and perhaps `cuda`.
function(headrace_add_operators name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "CPU_ONLY" "" "HEADERS;OPERATORS")
  if(NOT ARG_HEADERS OR NOT ARG_OPERATORS OR ARG_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "expected headrace_add_operators(NAME HEADERS FILE... OPERATORS TYPE... [CPU_ONLY])")
  endif()

  set(prelude "#define HEADRACE_LIBRARY \"${name}\"\n")
  list(JOIN ARG_OPERATORS ", " types)
  string(APPEND prelude "#define HEADRACE_OPERATORS ${types}\n")
  foreach(header ${ARG_HEADERS})
    cmake_path(ABSOLUTE_PATH header)
    string(APPEND prelude "#include \"${header}\"\n")
  endforeach()

  set(stem ${CMAKE_CURRENT_BINARY_DIR}/${name}.sources)
  file(CONFIGURE OUTPUT ${stem}/module.cpp CONTENT "${prelude}#include \"api/operator_module.h\"\n" @ONLY)
  add_library(${name} MODULE ${stem}/module.cpp)
  target_link_libraries(${name} PRIVATE headrace::internal)
  target_compile_options(${name} PRIVATE -ffp-contract=off)
  # It shares no symbol with the process that loads it, and has its own copy of the CUDA runtime. With a RUNPATH
  # in place of an RPATH, it would pass over the libstdc++ of a conda environment that loads it.
  target_link_options(${name} PRIVATE LINKER:--exclude-libs,ALL LINKER:--disable-new-dtags)
  set_target_properties(${name} PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden HEADRACE_DEVICES cpu)

  if(ARG_CPU_ONLY OR NOT HEADRACE_HAS_CUDA OR (DEFINED HEADRACE_CUDA AND NOT HEADRACE_CUDA))
    return()
  endif()
  set_property(TARGET ${name} APPEND PROPERTY HEADRACE_DEVICES cuda)
  target_compile_definitions(${name} PRIVATE HEADRACE_HAS_KERNELS)
  target_link_libraries(${name} PRIVATE CUDA::cudart_static)

  # nvcc looks for its tools beside the path that it is called by, and in conda's toolkit CMake finds a link.
  file(REAL_PATH ${CUDAToolkit_NVCC_EXECUTABLE} nvcc)
  if(NOT nvcc MATCHES "/nvcc$")  # a wrapper such as ccache needs the link's name
    set(nvcc ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()

  # nvcc is called directly, so that the project need not enable the language. A traced or wide kernel may spill.
  file(CONFIGURE OUTPUT ${stem}/kernel.cu CONTENT "${prelude}#include \"api/operator_kernel.cuh\"\n" @ONLY)
  set(includes "$<TARGET_PROPERTY:${name},INCLUDE_DIRECTORIES>")
  set(definitions "$<TARGET_PROPERTY:${name},COMPILE_DEFINITIONS>")
  set(tracings false false true true)
  set(widths false true false true)
  foreach(traced wide IN ZIP_LISTS tracings widths)
    set(object ${stem}/kernel_${traced}_${wide}.o)
    add_custom_command(OUTPUT ${object} DEPENDS ${stem}/kernel.cu DEPFILE ${object}.d VERBATIM COMMAND_EXPAND_LISTS
      COMMENT "Building the interpreter with ${name} (traced: ${traced}, wide: ${wide})"
      COMMAND ${nvcc} -c ${stem}/kernel.cu -o ${object} -MD -MF ${object}.d
        -ccbin ${CMAKE_CXX_COMPILER} -std=c++20 -O3 -gencode arch=compute_90a,code=sm_90a
        -Xcompiler=-fPIC,-fvisibility=hidden $<$<NOT:$<OR:$<BOOL:${traced}>,$<BOOL:${wide}>>>:-Xptxas=--warn-on-spills>
        -DHEADRACE_TRACED=${traced} -DHEADRACE_WIDE=${wide}
        "-D$<JOIN:${definitions},;-D>" "-I$<JOIN:${includes},;-I>")
    target_sources(${name} PRIVATE ${object})
  endforeach()
endfunction()
